import json
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.objectives.test_distillation import gradient, make_teacher, plain_kls, rows_of
from tests.tiny import tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import HELD_OUT, ROWS, correct, make_env, untimed, weights
from workbench.chat.ragged import values
from workbench.cli.main import main
from workbench.training.distillation import DistillTrainer
from workbench.views.run import panels


def make(env=None, policy=None, teacher=None, **options):
    env = env or wb.ChatEnv(ROWS, group_size=1, prompts_per_batch=6)
    policy, options = policy or tiny_policy(max_new_tokens=4), {"lr": 1e-2} | options
    return DistillTrainer(policy, env, teacher or make_teacher(hidden_size=48), **options)


def save(folder, seed):
    tiny_model(seed=seed).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("direction", ["reverse", "forward"])
def test_a_teacher_alone_lowers_the_held_out_kl(direction, capsys):
    trainer = make(direction=direction, eval_prompts=HELD_OUT, warmup=0)
    before, run = weights(trainer.teacher), trainer.train(12, progress=False)
    assert run.summary["after"]["eval_loss"] < 0.7 * run.summary["before"]["eval_loss"]
    assert all(row["loss"] == row["teacher_kl"] > 0 for row in run.metrics)
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-4
    assert torch.equal(weights(trainer.teacher), before)
    assert not run.diagnose() and "Warning" not in capsys.readouterr().err
    assert {"teacher_kl", "eval_loss"} <= panels(run).keys() and "reward" not in panels(run)


def test_with_a_reward_the_two_gradients_add_up():
    trainer = make(make_env(), teacher_weight=0.5, lr=0, max_grad_norm=1e9)
    row, policy = trainer.step(), trainer.policy
    found, batch = gradient(policy), trainer.run.rollout()
    assert batch["advantage"].any()
    divergence = plain_kls(policy, trainer.teacher, *rows_of(batch), "reverse").mean()
    (wanted := wb.GRPOLoss(policy)(batch) + 0.5 * divergence).backward()
    torch.testing.assert_close(found, gradient(policy), atol=1e-5, rtol=1e-3)
    assert row["loss"] == pytest.approx(wanted.item(), abs=1e-5)
    assert row["teacher_kl"] == pytest.approx(divergence.item(), abs=1e-5)
    assert {"reward", "teacher_kl"} <= panels(trainer.run).keys()


def test_a_reward_that_cannot_be_learned_from_still_measures_the_accuracy(caplog):
    plain = make().train(2, progress=False)
    env = make_env(correct, group_size=1, prompts_per_batch=6)
    run = make(env, eval_prompts=HELD_OUT).train(2, progress=False)
    assert "only the teacher is learned from" in caplog.text
    assert "accuracy" in run.summary["after"] and "rewards/correct" in run.metrics[0]
    assert run.metrics[-1]["loss"] == plain.metrics[-1]["loss"]


@pytest.mark.parametrize(("lora", "rewarded"), [(None, False), (2, True)])
def test_resuming_is_bit_for_bit(tmp_path, lora, rewarded):
    def start(**options):
        policy = wb.TransformersWrapper.from_pretrained(folder, lora=lora, max_new_tokens=4, seed=0)
        if rewarded:
            return make(make_env(), policy, minibatches=2, **options)
        return make(None, policy, eval_prompts=HELD_OUT, **options)

    folder, out = save(tmp_path / "student", 0), tmp_path / "run"
    whole = start()
    first = weights(whole.policy)
    whole.train(4, progress=False)
    start(out=out).train(2, progress=False)
    resumed = start(out=out, resume=True)
    resumed.train(4, progress=False)
    assert torch.equal(weights(resumed.policy), weights(whole.policy))
    assert not torch.equal(weights(whole.policy), first)
    assert untimed(resumed.run) == untimed(whole.run)


def test_a_run_is_not_resumed_as_something_else(tmp_path):
    run = make(make_env(), out=tmp_path).train(1, progress=False)
    stored = values(wb.Run.load(tmp_path).rollout(), ("teacher_kl", "full"))
    mask = torch.cat(rows_of(run.rollout())[1])
    assert float(torch.cat(stored)[mask].mean()) == pytest.approx(run.metrics[0]["teacher_kl"])
    for message, change in [
        ("teacher", {"teacher": make_teacher()}),
        ("other training data", {"env": make_env(rows=ROWS[1:])}),
        ("forward KL", {"direction": "forward"}),
        ("teacher_weight", {"teacher_weight": 2}),
    ]:
        with pytest.raises(ValueError, match=f"The run in .*{message}"):
            make(**{"env": make_env(), "out": tmp_path, "resume": True} | change)
    with pytest.raises(ValueError, match="with a teacher"):
        wb.GRPOTrainer(
            tiny_policy(max_new_tokens=4), make_env(), out=tmp_path, resume=True, lr=0.01
        )


def test_the_command_trains_and_resumes_from_another_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save("student", 0), save("teacher", 1)
    Path("data.jsonl").write_text("".join(json.dumps({"prompt": r["prompt"]}) + "\n" for r in ROWS))
    start = "distill data.jsonl --teacher teacher --model student --max-new-tokens 4 --lr 1e-2"
    assert main(f"{start} --seed 3 --steps 3 --out whole".split()) == 0
    assert "KL to the teacher" in capsys.readouterr().out
    assert main(f"{start} --seed 3 --steps 1 --out parts".split()) == 0
    monkeypatch.chdir("whole")
    assert main(["distill", "--resume", "--out", "../parts", "--steps", "3"]) == 0
    whole, parts = (
        wb.TransformersWrapper.from_pretrained(tmp_path / name / "model")
        for name in ("whole", "parts")
    )
    assert torch.equal(weights(whole), weights(parts))
    assert untimed(wb.Run.load(".")) == untimed(wb.Run.load("../parts"))
