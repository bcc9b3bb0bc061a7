"""A run folder of each released format opens, whole, and can be resumed."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.runs.folders import contents
from tests.training.setups import HELD_OUT, correct, make_env, make_trainer, weights

SAMPLES = Path(__file__).parent / "samples"


def trainer_for(folder, **options):
    policy = wb.TransformersWrapper.from_pretrained(folder / "base", device="cpu", max_new_tokens=4)
    return make_trainer(
        policy=policy,
        env=make_env(correct, prompts_per_batch=2),
        out=folder / "run",
        eval_prompts=HELD_OUT,
        kl=0.1,
        max_age=1,
        **options,
    )


def copy_sample(name, to, sharded):
    """``shards/`` holds the tensors of the run's checkpoint, as three ranks wrote them."""
    folder = Path(shutil.copytree(SAMPLES / name, to / name))
    shutil.copytree(SAMPLES / "format-1" / "base", folder / "base", dirs_exist_ok=True)
    if sharded:
        (checkpoint,) = (folder / "run" / "checkpoints").iterdir()
        (checkpoint / "tensors.safetensors").unlink()
        files = [Path(shutil.move(f, checkpoint)).name for f in (folder / "shards").iterdir()]
        state = json.loads((checkpoint / "state.json").read_text())
        (checkpoint / "state.json").write_text(json.dumps(state | {"files": sorted(files)}))
    return folder


@pytest.mark.parametrize(
    ("name", "sharded"), [("format-1", False), ("format-1", True), ("format-2", False)]
)
def test_a_stored_run_opens_and_resumes(name, sharded, tmp_path):
    folder = copy_sample(name, tmp_path, sharded)
    run = wb.Run.load(folder / "run")
    assert run.rollout_steps == [1, 2] and run.summary["after"]["prompts"] == 5
    for row in run.metrics:
        batch = run.rollout(row["step"])
        assert row["reward"] == sum(map(correct, batch["response"])) / 8
        assert "question" in wb.show(batch, "kl", display=False).text

    trainer = trainer_for(folder, resume=True)
    saved = wb.TransformersWrapper.from_pretrained(folder / "run" / "model", device="cpu")
    assert torch.equal(weights(trainer.policy), weights(saved))
    assert not torch.equal(weights(trainer.policy), weights(trainer.reference))
    assert len(trainer.buffer) == 16 and len(trainer.optimizer.state) == len(saved.parameters())
    assert trainer.train(3, progress=False).metrics[:2] == run.metrics
    assert trainer.run.rollout(3)["group"].unique().tolist() == [4, 5]


@pytest.mark.parametrize("sharded", [False, True])
def test_the_files_of_format_1_are_replaced_and_the_users_stay(sharded, tmp_path):
    folder = copy_sample("format-1", tmp_path, sharded)
    run = folder / "run"
    yours = [run / "model" / "README.md", run / "checkpoints" / "step-000002" / "notes.json"]
    for path in yours:
        path.write_text("mine")
    before = contents(run)
    with pytest.raises(ValueError, match="credit=episode, not turn"):
        trainer_for(folder, resume=True, credit="turn")
    assert contents(run) == before

    trainer = trainer_for(folder, resume=True)
    assert trainer.train(3, progress=False).checkpoint_steps == [3]
    assert list(yours[1].parent.iterdir()) == [yours[1]] and not list(run.rglob("*.yours-*"))
    assert [path.read_text() for path in yours] == ["mine"] * 2
    saved = wb.TransformersWrapper.from_pretrained(trainer.run.model_folder(3), device="cpu")
    assert torch.equal(weights(saved), weights(trainer.policy))
    assert wb.Run.load(run).config["format"] == 2


@pytest.mark.parametrize("harm", [Path.unlink, lambda f: f.write_bytes(f.read_bytes()[:-8])])
def test_a_lost_or_cut_shard_is_refused(harm, tmp_path):
    folder = copy_sample("format-1", tmp_path, sharded=True)
    harm(min(folder.glob("run/checkpoints/*/*.safetensors")))
    with pytest.raises(ValueError, match=r"step-000002.*Restore it from a copy"):
        trainer_for(folder, resume=True)
