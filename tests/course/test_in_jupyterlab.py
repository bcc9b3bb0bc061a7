"""Cells of the real notebooks in a real JupyterLab, with a tiny model in the real one's place."""

import io
import os
from pathlib import Path

import jupytext
import nbformat
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.tiny import tiny_model, tiny_tokenizer
from tests.views.test_jupyterlab import (  # noqa: F401
    chromium,
    folder,
    model,
    open_page,
    output,
    pytestmark,
    url,
)


def cell_with(number, text):
    (path,) = Path(__file__).parents[2].glob(f"notebooks/{number}*.py")
    code = (cell.source for cell in jupytext.read(path).cells if cell.cell_type == "code")
    return next(source for source in code if text in source)


EXERCISE = cell_with("01", "def leave_one_out")
CELLS = {
    # The tests' environment names a backend that shows nothing. This is a kernel's own default.
    "backend": "%env MPLBACKEND=module://matplotlib_inline.backend_inline",
    "imports": cell_with("01", "import workbench") + "\nSHORT = False",
    "model": cell_with("01", "from_pretrained"),
    "reward": cell_with("01", "def correct"),
    "trainer": cell_with("01", "wb.GRPOTrainer("),
    "hold": """
import time

def hold(run):
    if len(run.metrics) == 2:
        trainer.callbacks.remove(hold)
        print("Holding at step", 2, flush=True)
        time.sleep(300)

trainer.callbacks.append(hold)""",
    "train": cell_with("01", "trainer.train(").replace("else 48", "else 3"),
    "note": "before = trainer.run.summary['before']",
    "report": "[m['step'] for m in run.metrics], policy.version, run.summary['before'] is before",
    "blank": EXERCISE,
    "wrong": EXERCISE.replace("...", "rewards - rewards.mean(1, keepdim=True)"),
    "right": EXERCISE.replace("...", "wb.advantages.leave_one_out(rewards)"),
    "second": cell_with("02", "import workbench"),
    "plot": cell_with("02", "guessed.nonzero()"),
}


@pytest.fixture(scope="module")
def lab(chromium, url, folder):  # noqa: F811
    # A folder with the model's name is found first.
    for part in (tiny_model(num_hidden_layers=1), tiny_tokenizer()):
        part.save_pretrained(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    cells = [nbformat.v4.new_code_cell(source.strip()) for source in CELLS.values()]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "course.ipynb")
    page = open_page(chromium, url.replace("views.ipynb", "course.ipynb"), CELLS)
    run(page, "backend", "imports")
    return page


def cell(page, name):
    return page.locator(".jp-Notebook .jp-Cell").nth(list(CELLS).index(name))


def start(page, name):
    page.evaluate(
        """index => {
            jupyterapp.shell.currentWidget.content.activeCellIndex = index;
            window.running = jupyterapp.commands.execute('notebook:run-cell');
        }""",
        list(CELLS).index(name),
    )


def finish(page, name):
    """Wait for a cell, and return its outputs as JSON.

    JupyterLab paints text some frames after a cell has ended, so the page may still be blank.
    Check what is shown with ``expect``, which waits, and what is absent in these outputs.
    """
    page.evaluate("async () => { await window.running }")
    return page.evaluate(f"JSON.stringify({model(page, name)}.outputs.toJSON())")


def run(page, *names):
    """Run cells in turn, and return the last one's outputs."""
    for name in names:
        start(page, name)
        outputs = finish(page, name)
        assert "Traceback" not in outputs and '"output_type":"error"' not in outputs, outputs
    return outputs


def check_shown(page, name, text):
    assert text in run(page, name)
    expect(output(page, name)).to_contain_text(text)


def test_the_training_cell_goes_on_after_an_interrupt(lab):
    assert "A new run" not in run(lab, "model", "reward", "trainer")
    run(lab, "hold")
    start(lab, "train")
    expect(output(lab, "train")).to_contain_text("Holding at step 2")
    lab.evaluate("void jupyterapp.commands.execute('notebook:interrupt-kernel')")
    assert "KeyboardInterrupt" in finish(lab, "train")
    expect(output(lab, "train")).to_contain_text("KeyboardInterrupt")

    assert "A new run" not in run(lab, "note", "train")
    expect(cell(lab, "train").locator(".wb b").first).to_have_text("3 steps")
    check_shown(lab, "report", "([1, 2, 3], 3, True)")
    # A reader who goes back one cell further is told.
    check_shown(lab, "trainer", "A new run begins from a policy that has been trained for 3 steps")


def test_an_exercise_shows_one_verdict(lab):
    for name, words in {"blank": "Not answered", "wrong": "itself", "right": "Right."}.items():
        check_shown(lab, name, words)
        expect(cell(lab, name).locator(".jp-OutputArea-child")).to_have_count(1)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_plot_has_the_pages_background(lab, theme):
    lab.emulate_media(color_scheme=theme)
    light = str(theme == "light").lower()
    expect(lab.locator("body")).to_have_attribute("data-jp-theme-light", light)
    expect(lab.locator("#jupyterlab-splash")).to_have_count(0)
    run(lab, "second", "plot")
    picture = Image.open(io.BytesIO(cell(lab, "plot").locator("img").screenshot())).convert("L")
    _, commonest = max(picture.getcolors())
    assert commonest > 240 if theme == "light" else commonest < 40
    if pictures := os.environ.get("WORKBENCH_SCREENSHOTS"):
        for name in ("blank", "wrong", "right", "plot"):
            cell(lab, name).screenshot(path=Path(pictures) / f"course-{name}-{theme}.png")
