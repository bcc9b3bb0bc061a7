"""``--resume --out DIR`` needs no other flag, and a stopped command says what it saved."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

import workbench as wb
from tests.cli.test_commands import TRAIN, project, run  # noqa: F401
from tests.runs.folders import contents
from tests.runs.test_folder import room_for_files_of
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.setups import untimed
from workbench.cli.main import main

FLAGS = "--reward rewards.py:half --eval held.jsonl --kl 0.1 --lora 2 --seed 3 --token-budget 99"


def test_the_flags_are_remembered_wherever_the_command_is_typed(tmp_path):
    assert run(f"{TRAIN} {FLAGS} --steps 4 --out whole") == 0
    assert run(f"{TRAIN} {FLAGS} --steps 1 --keep-checkpoints 2 --out r") == 0
    assert run("train --resume --out r --steps 2") == 0
    os.chdir("r")  # Here "model" is another folder.
    assert run("train --resume --out=. --steps 3") == 0
    os.chdir(shutil.move(tmp_path / "r", tmp_path / "whole" / "moved") / "..")
    assert run("train --steps 4 --resume --out moved") == 0
    assert run("train --resume --out moved") == 0
    resumed = wb.Run.load("moved")
    assert untimed(resumed) == untimed(wb.Run.load(tmp_path / "whole"))
    assert resumed.checkpoint_steps == [3, 4] and resumed.config["token_budget"] == 99


def test_a_copied_project_uses_its_own_files(tmp_path, tmp_path_factory, capsys):
    assert run(f"{TRAIN} --steps 1 --out r") == 0
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "project")
    shutil.copy(copy / "held.jsonl", copy / "train.jsonl")
    before = contents(copy)
    assert run(f"train --resume --out {copy}/r") == 1
    assert "other training data" in capsys.readouterr().err and contents(copy) == before


def test_the_demo_resumes_with_its_own_command(monkeypatch, capsys):
    monkeypatch.setattr("workbench.cli.training.DEFAULT_MODEL", "model")
    with monkeypatch.context() as patch:
        patch.setattr("workbench.training.loggers.Warnings.__call__", interrupt)
        assert main(["demo", "--steps", "2", "--prompts", "1", "--out", "my run"]) == 130
    said, _, command = capsys.readouterr().err.partition(" To go on: workbench ")
    assert said.endswith("my run has a checkpoint of step 1, and the model of step 1.")
    assert main(["train", "--resume", "--out", "my run"]) == 1
    assert "is a run of `workbench demo`" in capsys.readouterr().err
    assert main(shlex.split(command)) == 0
    assert [row["episodes"] for row in wb.Run.load("my run").metrics] == [16, 16]


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_full_disk_is_not_reported_as_a_saved_model(capsys):
    assert run(f"{TRAIN} --steps 1 --out r") == 0
    capsys.readouterr()
    with room_for_files_of(70_000):
        assert run("train --resume --out r --steps 2") == 1
    said = capsys.readouterr()
    assert "after step 2. r has a checkpoint of step 1, and the model of step 1." in said.err
    assert "error: The model of step 2 could not be saved" in said.err and not said.out


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--lora 0", "--lora must be"), (f"--seed {2**70}", "seed must be at most")],
)
def test_a_number_out_of_range_is_told_at_once(flag, message, capsys):
    try:
        assert run(f"{TRAIN} {flag} --out r") == 1
    except SystemExit as usage:
        assert usage.code == 2
    assert message in capsys.readouterr().err and not Path("r").exists()


def test_an_error_holds_no_escape_codes(capfd):
    Path("red.py").write_text("def f(response):\n    raise ValueError('\\x1b[31mred\\x1b[2J')")
    assert run(f"{TRAIN} --reward red.py:f") == 1
    assert r"ValueError: red\x1b[2J" in (said := capfd.readouterr().err) and "\x1b" not in said

    wb.TransformersWrapper(tiny_model(intermediate_size=16), tiny_tokenizer()).save("other")
    shutil.copy("other/model.safetensors", "model")
    with pytest.raises(ValueError, match="cannot be loaded") as told:
        wb.TransformersWrapper.from_pretrained("model")
    assert "\x1b" not in f"{told.value} {told.value.__cause__} {capfd.readouterr()}"
