import json
from pathlib import Path

import pytest

import workbench as wb
from tests.tiny import tiny_policy
from tests.training.setups import HELD_OUT, letters, make_env, make_trainer

# Metrics of real SmolLM2-135M runs: the demo, and the runs of "When RL goes wrong".
RECORDED = Path(__file__).parent / "samples" / "recorded.json"


def faults(run):
    return {fault.name for fault in run.diagnose()}


def recorded(name, steps=None):
    record, run = json.loads(RECORDED.read_text())[name], wb.Run({})
    columns = record["metrics"]
    run.metrics = [
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ]
    run.metrics = run.metrics[:steps]
    run.summary = record["summary"] | ({"after": None} if steps else {})
    return run


def test_the_demo_gets_no_warning_at_any_step():
    for steps in [*range(1, 48), None]:
        assert faults(recorded("demo", steps)) == set()
    assert repr(recorded("demo").diagnose()) == "No fault found."


@pytest.mark.parametrize(
    ("name", "wanted"),
    [("hacked", {"reward without accuracy"}), ("collapsed", {"no spread", "entropy collapse"})],
)
def test_real_failures_are_named(name, wanted):
    assert faults(recorded(name)) >= wanted


def test_the_trainer_warns_once_as_it_goes(capsys):
    run = make_trainer(lambda: 0.0).train(7, progress=False)
    assert faults(run) == {"no spread", "replies cut off"}
    assert capsys.readouterr().err.count("Warning at step 5: In 100% of the groups") == 1


def test_a_reward_that_rises_alone_is_named():
    env = make_env(letters, group_size=8).append_transform(wb.Reward(lambda: 0, 0, "correct"))
    run = make_trainer(env=env, eval_prompts=HELD_OUT, warmup=0).train(20, progress=False)
    assert "reward without accuracy" in faults(run)


def test_a_learning_rate_far_too_high_blows_the_kl_up():
    trainer = make_trainer(policy=tiny_policy(max_new_tokens=4), lr=1.0, kl=1e-4, warmup=0)
    assert "KL blow-up" in faults(trainer.train(6, progress=False))
