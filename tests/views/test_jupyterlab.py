"""Drive the views in a real JupyterLab. Set WORKBENCH_SCREENSHOTS to a folder to keep pictures."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")

ROOT = Path(__file__).parents[2]
NOTEBOOK = "jupyterapp.shell.currentWidget"
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
SCRIPT = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"
CELLS = {
    "setup": """
import time
from pathlib import Path
import workbench as wb
from workbench.views.tree import show_tree
from tests.tasks.scripted import Scripted, play
from tests.tiny import tiny_policy
from tests.views.games import guessing
from tests.views.runs import with_rollouts
""",
    "show": f"""
rollout = play(["From $1 to $2?"], [{SCRIPT!r}, "It costs $5 and $6."])
wb.show(rollout[:1])
wb.show(rollout, "log_prob")
""",
    "dashboard": """
def hold(run):
    while not Path("go").exists():
        time.sleep(0.05)

def train(seed, lr, callbacks=()):
    variety = wb.Reward(lambda response: len(set(response)) / 8)
    env = wb.ChatEnv(["a", "b"], 4, 2).append_transform(variety)
    trainer = wb.GRPOTrainer(tiny_policy(), env, seed=seed, lr=lr, callbacks=callbacks)
    return trainer.train(4, progress=False)

run = train(0, 1e-3, [wb.Dashboard(), hold])
""",
    "finished": """
variety = wb.Reward(lambda response: len(set(response)) / 8)
env = wb.ChatEnv(["a"], 2, 1).append_transform(variety)
trainer = wb.GRPOTrainer(tiny_policy(), env, callbacks=[wb.Dashboard()])
trainer.train(1, progress=False);
""",
    "again": "trainer.train(1, progress=False);",
    "value": "trainer.train(1, progress=False)",
    "curve": "wb.learning_curve(run)",
    "compare": "wb.compare([run, train(1, 1e-3), train(0, 1e-2)])",
    "browse": "wb.browse(with_rollouts())",
    "search": "wb.browse(with_rollouts(), 'log_prob');",
    "playground": f"wb.playground(Scripted('old'), Scripted({SCRIPT!r}), samples=1)",
    "tree": "show_tree(guessing(secrets=[1, 2, 3, 4, 5, 6, 7, 8]))",
    "untrusted": """
from IPython.display import HTML
batch = guessing(secrets=[4, 6, 8])
HTML(show_tree(batch, [1.0 * mask for mask in batch["masks", "full"]], display=False).html)
""",
    "stripped": """
costs = wb.Reward(lambda response: len(response))
sums = play([{"prompt": "2 + 3?", "answer": "82"}], ["a\\nb", "c"], costs)
HTML(wb.show(sums, "advantage", display=False).html + env._repr_html_())
""",
    "long": "wb.browse(play(['Go on'], ['ten bytes ' * 1000]), 'mask')",
}
# A second notebook, whose kernel is interrupted and ended.
SAVED = {name: CELLS[name] for name in ("setup", "browse", "playground")} | {
    "define": """
def wait_if(place):
    if Path(place).exists():
        Path(place).unlink()
        time.sleep(300)

def pause(run):
    if len(run.metrics) == 2:
        wait_if("at-step-2")

def judged(response):
    if len(slow.run.metrics) == 3:
        wait_if("in-last-evaluation")
    return len(set(response)) / 8

env_of_slow = wb.ChatEnv(["a"], 2, 1).append_transform(wb.Reward(judged))
slow = wb.GRPOTrainer(
    tiny_policy(), env_of_slow, eval_prompts=["b"], callbacks=[wb.Dashboard(), pause], out="slow"
)
""",
    "interrupted": "",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def url(folder):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    for name, sources in {"views.ipynb": CELLS, "saved.ipynb": SAVED}.items():
        cells = [nbformat.v4.new_code_cell(source.strip()) for source in sources.values()]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / name)
    shutil.copy(ROOT / "notebooks" / "jupytext.toml", folder)
    for plugin, settings in {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "apputils-extension/themes": {"adaptive-theme": True},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        path = folder / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    own = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    env = os.environ | dict.fromkeys([*own, "JUPYTERLAB_WORKSPACES_DIR"], str(folder / "state"))
    env |= {
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "PYTHONPATH": str(ROOT),
    }
    token = secrets.token_hex()
    command = [
        *(
            sys.executable,
            "-m",
            "jupyterlab",
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port=0",
        ),
        f"--IdentityProvider.token=t{token}",
        "--expose-app-in-browser",
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 300
        while "is running at" not in (text := (folder / "log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, text
            time.sleep(0.1)
        port = json.loads(next((folder / "state").glob("jpserver-*.json")).read_text())["port"]
        yield f"http://127.0.0.1:{port}/lab/tree/views.ipynb?token=t{token}"
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def chromium():
    expect.set_options(timeout=300_000)
    quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)
        yield browser
        browser.close()


def open_page(chromium, url, cells):
    page = chromium.new_page(viewport={"width": 1400, "height": 1100})
    page.cell_names = list(cells)
    page.set_default_timeout(300_000)
    page.goto(url)
    page.wait_for_function(f"{KERNEL}?.status == 'idle'")
    return page


@pytest.fixture(scope="module")
def lab(chromium, url, folder):
    """The notebook after Run All. Training is held at step 1 until the dashboard has shown it."""
    page = open_page(chromium, url, CELLS)
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    failure = page.locator(".jp-RenderedText:has-text('Traceback')")
    first_step = output(page, "dashboard").get_by_text("1 step", exact=True)
    expect(first_step.or_(failure)).to_be_attached()
    assert not failure.all_inner_texts()
    (folder / "go").touch()
    expect(live(page, "long").locator(".card").or_(failure)).to_be_attached()
    assert not failure.all_inner_texts()
    return page


def output(page, cell):
    cells = page.locator(".jp-Notebook .jp-Cell")
    return cells.nth(page.cell_names.index(cell)).locator(".jp-OutputArea")


def live(page, cell):
    """The widget in a cell, without the hidden static form beside it."""
    return output(page, cell).locator(".wb-live")


def model(page, cell):
    return f"{NOTEBOOK}.content.widgets[{page.cell_names.index(cell)}].model"


def command(page, name, **options):
    page.evaluate("async args => void await jupyterapp.commands.execute(...args)", [name, options])


def keep_pictures(page, suffix):
    if folder := os.environ.get("WORKBENCH_SCREENSHOTS"):
        for cell in page.cell_names:
            if output(page, cell).is_visible():
                output(page, cell).screenshot(path=Path(folder) / f"{cell}-{suffix}.png")


def test_a_view_appears_once_in_mid_cell_and_at_the_end(lab):
    expect(output(lab, "show").locator(".jp-OutputArea-child")).to_have_count(2)
    expect(output(lab, "show").locator(".wb")).to_have_count(2)


def test_a_reply_is_text_to_the_browser_and_to_mathjax(lab):
    for cell in ("show", "playground"):
        expect(output(lab, cell)).to_contain_text(SCRIPT)
    expect(output(lab, "show")).to_contain_text("It costs $5 and $6.")
    assert lab.locator(".wb mjx-container").count() == 0
    assert lab.evaluate("window.hacked") is None


def test_the_dashboard_updates_in_place_and_ends_on_the_last_step(lab):
    expect(output(lab, "dashboard").locator(".wb b").first).to_have_text("4 steps")
    expect(output(lab, "dashboard").locator("img")).to_have_count(1)


def test_a_finished_cell_that_is_run_again_has_one_dashboard(lab):
    for cell in ("finished", "again", "value"):
        expect(output(lab, cell).locator(".wb img")).to_have_count(1)


def test_an_untrusted_notebook_keeps_the_tokens_colours_and_lines_and_lists_the_graph(lab):
    stripped = output(lab, "stripped")
    expect(stripped.locator(".drawn")).to_be_visible()
    expect(stripped.locator(".instead")).to_be_hidden()
    lab.evaluate(f"{model(lab, 'stripped')}.trusted = false")
    expect(stripped.locator("style")).to_have_count(0)
    expect(stripped.locator(".on").first).to_have_css("background-color", "rgba(59, 130, 246, 0.6)")
    assert "white-space:pre-wrap" in stripped.locator(".text").first.get_attribute("style")
    expect(stripped.locator(".drawn")).to_be_hidden()
    expect(stripped.locator(".instead")).to_be_visible()


def test_the_browser_answers_the_mouse_and_the_keyboard(lab):
    browser = live(lab, "browse")
    browser.get_by_label("Group").select_option(index=1)
    browser.get_by_label("Sample").select_option(index=2)
    browser.locator(".noUi-handle").press("ArrowLeft")
    expect(browser.locator(".text")).to_contain_text(["second", "step 1 b"])
    expect(browser.locator(".text")).to_have_count(2)


def test_the_browser_sorts_filters_and_searches_all_steps(lab):
    browser = live(lab, "search")
    matches = browser.locator("select[size] option")
    browser.get_by_label("Sort").select_option("lowest reward")
    expect(matches).to_have_count(8)
    expect(browser.locator(".text").last).to_contain_text("step 2 a")
    browser.get_by_label("Only").select_option("positive advantage")
    expect(matches).to_have_count(4)
    browser.get_by_label("In reply").fill("STEP 1")
    browser.get_by_label("In reply").press("Enter")
    expect(matches).to_have_count(2)
    matches.last.click()
    expect(browser.locator(".text")).to_contain_text(["second", "step 1 b"])
    expect(output(lab, "search").locator(".wb:visible")).to_have_count(1)


def test_the_browser_has_a_tab_for_the_tree(lab):
    browser = live(lab, "browse")
    browser.get_by_role("button", name="tree").click()
    expect(browser.locator(".tree .node")).to_have_count(3)
    browser.get_by_role("button", name="advantage").click()
    expect(browser.locator(".tree")).to_have_count(0)


def test_a_tree_grows_to_the_right_and_keeps_its_colours_in_an_untrusted_notebook(lab):
    nodes = output(lab, "tree").locator(".tree .node")
    expect(nodes.nth(1)).to_be_visible()
    # Both in one call, because the page moves when an output above them is painted.
    root, child, *_ = nodes.evaluate_all("all => all.map(e => e.getBoundingClientRect().toJSON())")
    assert child["y"] == root["y"] and child["x"] > root["x"] + root["width"]

    lab.evaluate(f"{model(lab, 'untrusted')}.trusted = false")
    untrusted = output(lab, "untrusted")
    expect(untrusted.locator("style")).to_have_count(0)
    expect(untrusted.locator("li li").first).to_contain_text("4× Higher than 4.6∎ reward 0.50")
    blue = "rgba(59, 130, 246, 0.6)"
    expect(untrusted.locator("li b").first).to_have_css("background-color", blue)


def test_the_playground_takes_a_typed_prompt(lab):
    playground = live(lab, "playground")
    playground.locator("textarea").fill("Something else")
    playground.get_by_role("button", name="Generate").click()
    expect(playground.locator(".wb b").first).to_have_text("Something else")


def test_ten_thousand_tokens_are_all_there_and_can_be_recoloured(lab):
    long = live(lab, "long")
    long.get_by_role("button", name="entropy").click()
    expect(long.locator(".end")).to_contain_text("entropy (nats)")
    long.locator(".on").last.hover()
    expect(long.locator(".on")).to_have_count(10_001)
    assert long.bounding_box()["height"] < 1000  # It scrolls within its own box.


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_text_follows_the_theme(lab, theme):
    lab.emulate_media(color_scheme=theme)
    expect(lab.locator("body")).to_have_attribute(
        "data-jp-theme-light", str(theme == "light").lower()
    )
    expect(lab.locator("#jupyterlab-splash")).to_have_count(0)
    for cell in ("show", "browse"):
        colour = output(lab, cell).locator(".on").first.evaluate("e => getComputedStyle(e).color")
        assert ("255, 255, 255" in colour) == (theme == "dark")
    keep_pictures(lab, theme)


def test_a_notebook_is_interrupted_saved_and_reopened(chromium, url, folder):
    address = url.replace("/tree/views.ipynb", "/workspaces/saved/tree/saved.ipynb")
    page = open_page(chromium, address, SAVED)
    command(page, "notebook:run-all-cells")
    check_one_dashboard_and_bar(page, folder, "slow.train(3)", 2, interrupt="at-step-2")
    check_one_dashboard_and_bar(page, folder, "slow.train(3)", 3, interrupt="in-last-evaluation")
    check_one_dashboard_and_bar(page, folder, "slow.train(3)", 3)
    check_one_dashboard_and_bar(page, folder, "run = slow.train(3)  # An edit", 3)

    live(page, "browse").get_by_role("button", name="entropy").click()
    live(page, "playground").locator("textarea").fill("The last question")
    live(page, "playground").get_by_role("button", name="Generate").click()
    expect(output(page, "browse").locator(".wb-saved")).to_contain_text("entropy (nats)")
    expect(output(page, "playground").locator(".wb-saved")).to_contain_text("The last question")
    page.evaluate(f"{NOTEBOOK}.context.save()")
    for name in ("saved.ipynb", "saved.py"):
        assert "# An edit" in (folder / name).read_text()

    page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")
    page.goto(address)
    # JupyterLab starts a new kernel, which knows none of the widgets.
    expect(output(page, "browse")).to_contain_text("model not found")
    check_static_forms(page, "reopened")

    for trusted in (True, False):
        notebook = nbformat.read(folder / "saved.ipynb", 4)
        if not trusted:  # Any change breaks the signature.
            notebook.cells[0].source += "\n# From a colleague"
        nbformat.write(notebook, folder / (path := f"copy-{trusted}.ipynb"))
        command(page, "application:close-all")
        command(page, "docmanager:open", path=path, kernelPreference={"shouldStart": False})
        check_static_forms(page, "no-kernel" if trusted else "untrusted")
        assert page.evaluate(f"{model(page, 'browse')}.trusted") is trusted
        assert page.evaluate(f"!{KERNEL}")
    page.close()


def check_one_dashboard_and_bar(page, folder, source, steps, interrupt=None):
    """Run the last cell, and interrupt it where the kernel finds the file ``interrupt``."""
    cell = output(page, "interrupted")
    page.evaluate(f"{model(page, 'interrupted')}.sharedModel.setSource({source!r})")
    page.evaluate(f"{NOTEBOOK}.content.activeCellIndex = {page.cell_names.index('interrupted')}")
    if interrupt:
        (folder / interrupt).touch()
    page.evaluate("void (window.ran = jupyterapp.commands.execute('notebook:run-cell'))")
    if interrupt:
        deadline = time.monotonic() + 300
        while (folder / interrupt).exists():  # The kernel removes it, and then sleeps.
            assert time.monotonic() < deadline, cell.inner_text()
            time.sleep(0.05)
        command(page, "notebook:interrupt-kernel")
    page.evaluate("ran.then(() => {})")
    expect(cell.get_by_text("KeyboardInterrupt").first).to_have_count(1 if interrupt else 0)
    expect(cell.locator(".wb img")).to_have_count(1)
    expect(cell.locator(".wb b").first).to_have_text(f"{steps} steps")
    expect(cell.get_by_text("accuracy after")).to_have_count(0 if interrupt else 1)
    expect(cell.get_by_text(re.compile(rf"█.*\s{steps}/3\s"))).to_have_count(1)


def check_static_forms(page, picture):
    shown = {"browse": "entropy (nats)", "playground": "The last question", "interrupted": "3/3"}
    for cell, text in shown.items():
        expect(output(page, cell).get_by_text(text).first).to_be_visible()
    expect(output(page, "interrupted").locator(".wb img")).to_be_visible()
    visible = page.locator(".jp-Notebook").inner_text()
    assert "Loading widget" not in visible and "model not found" not in visible
    assert page.evaluate("window.hacked") is None
    keep_pictures(page, picture)
