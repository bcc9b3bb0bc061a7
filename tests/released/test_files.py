"""What a release stored opens, and goes on as it did in that release."""

import json
import shutil

import pytest

import workbench as wb
from tests.released import stored
from tests.released.programs import assert_same, assert_same_outcome, outcome, recorded


@pytest.mark.parametrize(("folder", "name", "record"), recorded("runs.json"))
def test_a_run_resumes(folder, name, record, tmp_path):
    shutil.unpack_archive(folder / f"run-{name}.zip", tmp_path)
    earlier = wb.Run.load(tmp_path).metrics
    with stored.TRAINERS[name](out=tmp_path, resume=True) as trainer:
        assert_same_outcome(outcome(trainer, 4), record)
    run = wb.Run.load(tmp_path)
    assert run.metrics[:2] == earlier and run.rollout_steps == [1, 2, 3, 4]
    if name == "async":  # Step 3 trained on the stored batch. A new one would not be stale.
        assert run.metrics[2]["staleness"] == trainer.max_staleness == 1
        assert trainer.workers.count == 1 and trainer.workers.env is trainer.env


@pytest.mark.parametrize(("folder", "name", "record"), recorded("buffers.json"))
def test_a_buffer_goes_on(folder, name, record):
    buffer = stored.BUFFERS[name]()
    buffer.load(folder / "buffers" / name)
    assert stored.go_on_with_buffer(buffer) == record


@pytest.mark.parametrize(("folder", "name", "record"), recorded("envs.json"))
def test_an_env_goes_on(folder, name, record):
    with stored.open_env(name) as env:
        env.load_state_dict(json.loads((folder / "envs" / f"{name}.json").read_text()))
        assert_same(stored.go_on_with_env(env), record)
