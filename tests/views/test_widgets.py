import shutil

import pytest
from bs4 import BeautifulSoup
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import workbench as wb
from tests.tasks.scripted import Scripted
from tests.tiny import tiny_policy
from tests.views.controls import controls, screen
from tests.views.runs import made_up, with_rollouts


def texts(html):
    return [block.get_text() for block in BeautifulSoup(html, "html.parser").select(".text")]


def test_the_browser_follows_its_controls_and_reads_a_folder(tmp_path):
    with_rollouts(tmp_path)
    view = wb.browse(tmp_path, display=False)
    step, group, sample, color = controls(view, "Step", "Group", "Sample", "ToggleButtons")
    assert texts(view.html)[1:] == ["step 2 a<|im_end|>", "step 2 b<|im_end|>"]
    assert color.options == ("mask", "log_prob", "advantage", "entropy", "tree")

    group.index, sample.index, step.value, color.value = 1, 2, 1, "entropy"
    prompt, reply = texts(screen(view))
    assert "second" in prompt and reply == "step 1 b<|im_end|>" and "entropy (nats)" in screen(view)


def test_the_browser_shows_an_error_where_it_can_be_seen(tmp_path):
    view = wb.browse(with_rollouts(tmp_path), display=False)
    shutil.rmtree(tmp_path / "rollouts")
    controls(view, "Step")[0].value = 1
    assert "no episodes for step 1" in screen(view)


def test_the_browser_refuses_what_is_not_there():
    with pytest.raises(ValueError, match="no rollouts"):
        wb.browse(made_up([]))
    with pytest.raises(ValueError, match=r"step 7.*\[1, 2\]"):
        wb.browse(with_rollouts(), step=7)


def test_the_playground_asks_both_models_and_keeps_the_context_and_their_settings():
    base, trained = Scripted("old"), Scripted("new")
    row = {
        "messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    }
    view = wb.playground(base, trained, row, samples=2, display=False)
    assert texts(view.html) == ["old<|im_end|>"] * 2 + ["new<|im_end|>"] * 2

    box, button, temperature = controls(view, "Textarea", "Generate", "Temperature")
    box.value, temperature.value = "<b>Why?", 0.0
    button.click()
    assert texts(screen(view)) == ["old<|im_end|>", "new<|im_end|>"] and "<b>Why" not in screen(
        view
    )
    for policy in (base, trained):
        prompt, used = policy.heard[-1]
        assert "Be brief" in prompt and "<b>Why?" in prompt and "Hi" not in prompt
        assert (used, policy.temperature) == (0, 1)


def test_the_playground_survives_a_prompt_that_is_too_long():
    policy = Scripted("a")
    policy.context_length = 100
    view = wb.playground(policy, policy, display=False)
    box, button = controls(view, "Textarea", "Generate")
    box.value = "x" * 200
    button.click()
    assert "no room for a reply" in screen(view) and not button.disabled


def test_the_dashboard_draws_the_last_step_of_an_interrupted_cell(monkeypatch):
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    drawn = []
    monkeypatch.setattr(shell, "kernel", None, raising=False)
    monkeypatch.setattr(shell.display_pub, "publish", lambda data, **_: drawn.append(data))
    monkeypatch.setattr("workbench.views.dashboard._PATIENCE", 1e9)
    shell.push({"dashboard": wb.Dashboard(), "run": made_up([0.0])})
    cell = "for step in (2, 3, 4):\n run.metrics.append({'step': step}); dashboard(run)\n"
    try:
        shell.run_cell(cell + "raise KeyboardInterrupt")
        shell.run_cell("pass")
    finally:
        InteractiveShell.clear_instance()
    assert [data["text/plain"].split(",")[0] for data in drawn] == ["2 steps", "4 steps"]


def test_a_trained_run_s_folder_can_be_coloured_by_kl(tmp_path):
    env = wb.ChatEnv(["a"], 4, 1).append_transform(wb.Reward(lambda response: len(set(response))))
    wb.GRPOTrainer(tiny_policy(), env, out=tmp_path, kl=0.1, lr=0.1).train(2, progress=False)
    page = BeautifulSoup(wb.browse(tmp_path, "kl", display=False).html, "html.parser")
    assert any(span["style"].endswith(",0.60)") for span in page.select(".on"))
