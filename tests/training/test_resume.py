"""However a run is cut short, going on gives the run that was never stopped."""

import json
import random
import signal
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import pytest
import torch

import workbench as wb
from tests.tiny import tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import (
    HELD_OUT,
    ROWS,
    letters,
    make_env,
    make_trainer,
    untimed,
    weights,
)
from workbench.runs import checkpoints

SETTINGS = dict(kl=0.1, passes=2, minibatches=2, max_age=1, warmup=3, checkpoint_every=2)


def noisy(response):
    return letters(response) + random.random()


def start(reward=noisy, **options):
    random.seed(options.get("resume", 0))  # A new process has another state.
    return make_trainer(reward, **SETTINGS | options)


@cache
def unbroken():
    trainer = start()
    return untimed(trainer.train(5, progress=False)), weights(trainer.policy)


def assert_resumes(folder, at):
    trainer = start(out=folder, resume=True)
    assert len(trainer.run.metrics) == at
    trainer.train(5, progress=False)
    assert untimed(wb.Run.load(folder)) == unbroken()[0]
    assert torch.equal(weights(trainer.policy), unbroken()[1])
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-000005"]


def test_a_finished_run_is_extended(tmp_path):
    start(out=tmp_path).train(3, progress=False)
    assert_resumes(tmp_path, at=3)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_stop_in_mid_sampling_keeps_the_last_whole_step(tmp_path, error):
    calls = iter(range(10**6))

    def fails(response):
        if next(calls) == 3 * 16 + 5:
            raise error
        return noisy(response)

    fails.__name__ = "noisy"
    trainer = start(fails, out=tmp_path)
    with pytest.raises(KeyboardInterrupt if error is KeyboardInterrupt else wb.TransformError):
        trainer.train(5, progress=False)
    saved = wb.TransformersWrapper.from_pretrained(tmp_path / "model", device="cpu")
    assert torch.equal(weights(saved), weights(trainer.policy))
    assert_resumes(tmp_path, at=3)


@pytest.mark.parametrize(("presses", "kept"), [(1, 4), (2, 2)])
def test_ctrl_c_in_mid_update_waits_for_the_step_unless_it_is_repeated(tmp_path, presses, kept):
    trainer = start(out=tmp_path)
    pressed = []

    def press(*_):
        while len(trainer.run.metrics) == 3 and len(pressed) < presses:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)

    trainer.optimizer.register_step_post_hook(press)
    with pytest.raises(KeyboardInterrupt):
        trainer.train(5, progress=False)
    assert_resumes(tmp_path, at=kept)


def test_an_interrupted_trainer_goes_on_in_the_same_notebook():
    def interrupt_once(run):
        if len(run.metrics) == 2:
            raise KeyboardInterrupt

    trainer = start(callbacks=[interrupt_once])
    with pytest.raises(KeyboardInterrupt):
        trainer.train(5, progress=False)
    assert untimed(trainer.train(5, progress=False)) == unbroken()[0]


def test_a_failed_sync_keeps_its_step_and_is_made_again_before_the_next(tmp_path):
    sampler = tiny_policy(max_new_tokens=4)
    trainer = make_trainer(out=tmp_path, sampler=sampler)
    sampler.sync = Mock(side_effect=ConnectionError)
    with pytest.raises(ConnectionError):
        trainer.train(2, progress=False)
    assert trainer.run.checkpoint_steps == [1]
    del sampler.sync
    assert trainer.step()["logprob_gap"] < 1e-4
    assert trainer.run.rollout(2)["policy_version"].unique().tolist() == [1]


def test_a_kill_leaves_half_written_files_that_are_passed_over(tmp_path):
    trainer = start(out=tmp_path)
    trainer.train(2, progress=False)
    trainer.step()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    draft = tmp_path / "checkpoints" / ".step-000004.partial"
    draft.mkdir()
    (draft / "state.json").write_text("{")
    assert len(wb.Run.load(tmp_path).metrics) == 3
    assert_resumes(tmp_path, at=2)


def test_a_failed_checkpoint_leaves_the_last_one(tmp_path, monkeypatch):
    trainer = start(out=tmp_path)
    trainer.train(2, progress=False)

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoints, "save_file", full)
        trainer.train(5, progress=False)
    assert_resumes(tmp_path, at=2)


def test_a_run_with_no_checkpoint_can_be_started_again_however_often_it_stops(tmp_path):
    start(out=tmp_path).step()
    with pytest.raises(KeyboardInterrupt):
        trainer = start(out=tmp_path, resume=True)
        trainer.env.rollout = Mock(side_effect=KeyboardInterrupt)
        trainer.train(5, progress=False)
    assert len(start(out=tmp_path, resume=True).train(1, progress=False).metrics) == 1


@pytest.mark.filterwarnings("ignore:The reward is not just")
def test_evaluating_changes_no_sample():
    watched = start(eval_prompts=HELD_OUT, eval_every=1)
    watched.train(5, progress=False)
    assert torch.equal(weights(watched.policy), unbroken()[1])


@pytest.mark.filterwarnings("ignore:The reward is not just")
def test_replaced_settings_take_effect(tmp_path):
    seen = []
    trainer = make_trainer(out=tmp_path, eval_prompts=HELD_OUT)
    trainer.callbacks.append(lambda run: seen.append(run.checkpoint_steps))
    trainer.settings = replace(trainer.settings, eval_every=1, checkpoint_every=1)
    assert "accuracy" in trainer.train(1, progress=False).metrics[0] and seen == [[1]]


def test_a_replaced_setting_is_used_and_recorded_or_refused(tmp_path):
    trainer = make_trainer(out=tmp_path, warmup=0, checkpoint_every=1)
    trainer.settings = replace(trainer.settings, lr=0.003, keep_checkpoints=2)
    for change in [dict(kl=0.1), dict(entropy=0.1), dict(passes=2), dict(seed=1)]:
        with pytest.raises(ValueError, match=f"{next(iter(change))}=.* would have no effect"):
            trainer.settings = replace(trainer.settings, **change)
    run = trainer.train(2, progress=False)
    assert run.metrics[0]["lr"] == 0.003 and run.checkpoint_steps == [1, 2]
    assert len(make_trainer(out=tmp_path, resume=True, warmup=0, lr=0.003).run.metrics) == 2


def test_lora_resumes_whatever_its_adapters_started_as(tmp_path):
    tiny_policy().save(tmp_path / "base")

    def train(steps, seed, **options):
        policy = wb.TransformersWrapper.from_pretrained(
            tmp_path / "base", device="cpu", lora=2, max_new_tokens=4, seed=seed
        )
        make_trainer(policy=policy, kl=0.1, **options).train(steps, progress=False)
        return weights(policy)

    train(2, 0, out=tmp_path / "run")
    assert torch.equal(train(4, 1, out=tmp_path / "run", resume=True), train(4, 0))


def other_model():
    return wb.TransformersWrapper(tiny_model(seed=1), tiny_tokenizer(), max_new_tokens=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: dict(resume=False), "already holds a run"),
        (lambda: dict(policy=other_model()), "another model"),
        (lambda: dict(env=make_env(rows=[*ROWS[:-1], "changed"])), "other training data"),
        (lambda: dict(env=make_env(system="Be brief.")), "system=None, not Be brief"),
        (lambda: dict(lr=0.5), "lr=0.01, not 0.5"),
        (lambda: dict(objective="rloo"), "objective=grpo, not rloo"),
    ],
)
def test_a_run_is_not_overwritten_or_continued_as_another(tmp_path, options, message):
    make_trainer(out=tmp_path).train(1, progress=False)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises((ValueError, FileExistsError), match=message):
        make_trainer(**dict(out=tmp_path, resume=True) | options())
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_run_that_fails_at_once_leaves_its_folder_free(tmp_path):
    with pytest.raises(wb.TransformError, match="nan"):
        make_trainer(lambda: float("nan"), out=tmp_path).train(1, progress=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("file", ["config.json", "checkpoints/step-000001/state.json"])
def test_a_newer_format_is_refused(tmp_path, file):
    make_trainer(out=tmp_path).train(1, progress=False)
    path = tmp_path / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        make_trainer(out=tmp_path, resume=True)
