"""The run folder belongs to its user, and what is said about it is true."""

import json
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import workbench as wb
from tests.runs.folders import contents, total_in, totals, walk
from tests.training.setups import HELD_OUT, correct, make_trainer, weights
from workbench.runs.folder import describe


def assert_refused(folder, error, message, resume=walk):
    before = contents(folder)
    with pytest.raises(error, match=message):
        resume(out=folder, resume=True)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("part", "error", "message"),
    [
        ("checkpoints", FileNotFoundError, "lost its checkpoints"),
        ("checkpoints/step-000004", FileNotFoundError, "had a checkpoint of step 4"),
        ("checkpoints/step-000004/tensors.safetensors", ValueError, "safetensors is missing"),
        ("checkpoints/step-000004/SHA256SUMS", ValueError, "SHA256SUMS is missing"),
        ("metrics.jsonl", ValueError, "Restore metrics.jsonl"),
        ("config.json", FileExistsError, r"Choose another folder\.$"),
    ],
)
def test_a_run_that_has_lost_a_part_is_refused_and_left_as_it_is(tmp_path, part, error, message):
    walk(tmp_path, checkpoint_every=2, keep_checkpoints=2).train(4, progress=False)
    shutil.rmtree(path) if (path := tmp_path / part).is_dir() else path.unlink()
    assert_refused(tmp_path, error, message)


def test_going_back_as_the_error_advises_keeps_the_later_model(tmp_path, caplog):
    walk(tmp_path, checkpoint_every=2, keep_checkpoints=2).train(4, progress=False)
    shutil.rmtree(tmp_path / "checkpoints" / "step-000004")
    assert_refused(tmp_path, FileNotFoundError, 'set "checkpoint" to 2 in saved.json')
    saved = json.loads((tmp_path / "saved.json").read_text())
    (tmp_path / "saved.json").write_text(json.dumps(saved | {"checkpoint": 2}))
    run = walk(tmp_path, resume=True).train(3, progress=False)
    assert [total_in(run.model_folder(n)) for n in (2, 3, 4)] == [totals()[n] for n in (2, 3, 4)]
    assert "is of step 4, and stays" in caplog.text


def test_copies_and_notes_outlive_training(tmp_path):
    walk(tmp_path).train(6, progress=False)
    for name in ("best", "step-000006-best", "step-000099"):
        shutil.copytree(tmp_path / "checkpoints/step-000006", tmp_path / "checkpoints" / name)
    for name in ("model/README.md", "model/a.json", "checkpoints/step-000006/notes"):
        (tmp_path / name).write_text("mine")
    copies = contents(tmp_path / "checkpoints")
    copies = {
        p: raw for p, raw in copies.items() if p.parent.name != "step-000006" or raw == b"mine"
    }

    run = walk(tmp_path, resume=True).train(8, progress=False)
    now = contents(tmp_path / "checkpoints")
    assert {p: raw for p, raw in now.items() if p.parent.name != "step-000008"} == copies
    assert run.checkpoint_steps == [8] and total_in(tmp_path / "model") == totals()[8]
    for name in ("README.md", "a.json.yours-1"):
        assert (tmp_path / "model" / name).read_text() == "mine"


def test_a_kept_model_may_be_edited_or_deleted(tmp_path):
    run = walk(tmp_path, checkpoint_every=1, keep_checkpoints=2).train(2, progress=False)
    (edited := run.model_folder(1) / "a.json").write_text("mine")
    shutil.rmtree(tmp_path / "checkpoints" / "step-000002" / "model")
    assert walk(tmp_path, resume=True).train(3, progress=False).checkpoint_steps == [2, 3]
    assert contents(tmp_path / "checkpoints" / "step-000001") == {edited: b"mine"}


@pytest.mark.parametrize("name", ["tensors.safetensors", "state.json", "buffer-0/buffer.zip"])
def test_one_flipped_byte_in_a_checkpoint_is_told(tmp_path, name):
    def trainer(**options):
        return make_trainer(max_age=1, **options)

    trainer(out=tmp_path).train(1, progress=False)
    raw = (path := tmp_path / "checkpoints" / "step-000001" / name).read_bytes()
    for at in (0, len(raw) // 2, len(raw) - 1):
        path.write_bytes(raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :])
        assert_refused(tmp_path, ValueError, "step-000001.* is damaged", trainer)


def test_a_second_writer_is_told_and_a_killed_ones_lock_does_not_block(tmp_path):
    first = walk(tmp_path)
    first.train(2, progress=False)
    second = walk(tmp_path, resume=True)
    first.callbacks = [lambda run: assert_refused(tmp_path, BlockingIOError, "Another process")]
    first.train(3, progress=False)
    assert_refused(
        tmp_path, FileExistsError, "Another trainer has written", lambda **_: second.train(4, False)
    )

    code = "import filelock, sys; (lock := filelock.FileLock(sys.argv[1])).acquire(); input('.')"
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / ".lock"], **pipes) as holder:
        assert holder.stdout.read(1) == b"."
        assert_refused(tmp_path, BlockingIOError, "Another process is training")
        holder.kill()
    assert walk(tmp_path, resume=True).train(4, progress=False).checkpoint_steps == [4]


@contextmanager
def room_for_files_of(size):
    """The system itself refuses the write, so each library fails as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("size", "lost", "model"),
    [(200_000, "checkpoint", 2), (70_000, "model", 1), (9000, "metrics", 1)],
)
def test_a_full_disk_is_told_truly_and_calling_again_saves_the_step(tmp_path, size, lost, model):
    trainer = make_trainer(out=tmp_path)
    trainer.train(1, progress=False)
    with pytest.raises(OSError, match=f"The {lost} of step 2 could not"), room_for_files_of(size):
        trainer.train(2, progress=False)
    assert describe(tmp_path).endswith(f"a checkpoint of step 1, and the model of step {model}.")

    trainer.train(2, progress=False)
    assert describe(tmp_path).endswith("a checkpoint of step 2, and the model of step 2.")
    resumed = make_trainer(out=tmp_path, resume=True)
    assert torch.equal(weights(resumed.policy), weights(trainer.policy))
    assert resumed.run.rollout_steps == [1, 2]


@pytest.mark.parametrize(("figure", "pick"), [("score", max), ("loss", min)])
def test_the_latest_and_the_best_are_kept_also_after_a_resume(tmp_path, figure, pick):
    def train(steps, **options):
        def evaluate():
            return {figure: float(loop.algorithm.total)}

        loop = walk(tmp_path, checkpoint_every=5, evaluate=evaluate, eval_every=1, **options)
        return loop.train(steps, progress=False)

    train(7, keep_checkpoints=2, keep_best=True)
    run, best = train(30, resume=True), pick(range(1, 31), key=totals().get)
    assert run.best_step == best and len(run.checkpoint_steps) in (2, 3)
    assert {25, 30, best} >= set(run.checkpoint_steps) >= {best, 30}
    assert total_in(run.model_folder("best")) == totals()[best]
    with pytest.raises(KeyError, match=r"models for the steps .* none for 10"):
        run.model_folder(10)


def test_each_kept_checkpoint_loads_as_the_model_of_its_step(tmp_path):
    seen = {}
    options = dict(checkpoint_every=1, keep_checkpoints=2, keep_best=True, eval_every=1)
    trainer = make_trainer(correct, out=tmp_path, eval_prompts=HELD_OUT, **options)
    trainer.callbacks.append(lambda run: seen.update({len(run.metrics): weights(trainer.policy)}))
    run = trainer.train(4, progress=False)
    seen["best"] = seen[max(run.metrics, key=lambda row: row["accuracy"])["step"]]
    for step in (3, 4, "best"):
        folder = wb.Run.load(tmp_path).model_folder(step)
        loaded = wb.TransformersWrapper.from_pretrained(folder, device="cpu")
        assert torch.equal(weights(loaded), seen[step])


@pytest.mark.parametrize("keep", [0, True, 1.5])
def test_a_bad_number_of_checkpoints_is_refused(tmp_path, keep):
    with pytest.raises(ValueError, match="keep_checkpoints must be"):
        walk(tmp_path / "run", keep_checkpoints=keep)
    assert not (tmp_path / "run").exists()
