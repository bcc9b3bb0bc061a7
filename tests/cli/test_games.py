import json
from pathlib import Path

import pytest

import workbench as wb
from tests.tiny import tiny_policy
from tests.training.setups import untimed
from workbench.cli import training
from workbench.cli.main import main

GAME = """
class Parity:
    def reset(self, seed, options=None):
        return (options["answer"] if options else str(seed)), {}

    def step(self, reply):
        return "Again.", float(sum(reply.encode()) % 2), sum(reply.encode()) % 2, False, {}

class Broken(Parity):
    def step(self, reply):
        return 1 / 0

def always(response):
    return 1.0
"""
TRAIN = "train --model model --prompts 2 --group-size 3 --max-new-tokens 2 --lr 1e-2 --max-turns 2"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_policy().save("model")
    Path("game.py").write_text(GAME)


def run(command):
    return main(command.split())


def test_a_game_needs_no_data_and_resumes_with_its_flags():
    command = f"{TRAIN} --game game.py:Parity --credit tree --eval-games 5"
    assert run(f"{command} --steps 3 --out whole") == run(f"{command} --steps 1 --out parts") == 0
    assert run("train --resume --out parts --steps 3") == 0
    whole, parts = wb.Run.load("whole"), wb.Run.load("parts")
    assert untimed(whole) == untimed(parts) and whole.summary == parts.summary
    assert (whole.config["credit"], whole.config["max_turns"]) == ("tree", 2)
    assert whole.summary["after"]["prompts"] == 5


def test_a_game_gets_data_rows_and_a_judge():
    Path("rows.jsonl").write_text(json.dumps({"prompt": "Hello", "answer": "Goodbye"}))
    flags = "rows.jsonl --game game.py:Parity --correct game.py:always --steps 1 --out run"
    assert run(f"{TRAIN} {flags}") == 0
    batch = wb.Run.load("run").rollout(1)
    assert batch["history"].full[0][0].content == "Goodbye"
    assert batch["rewards", "correct"].all() and batch["reward"].max() <= 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Give DATA, a file of prompts, or --game"),
        ("--game none.py:Parity", "--game must be FILE.py:NAME"),
        ("--game game.py:Other", "It has: Parity, Broken"),
        ("--game game.py:Broken", "The game Broken with seed 0, at turn 1, raised ZeroDivision"),
    ],
)
def test_errors_are_explained(flags, words, capsys):
    assert run(f"{TRAIN} {flags}") == 1
    assert words in capsys.readouterr().err


def test_the_guessing_demo_plays_each_secret_once_with_tree_credit(monkeypatch):
    monkeypatch.setattr(training, "DEFAULT_MODEL", "model")
    assert run("demo --task guess --steps 1 --prompts 2 --out run") == 0
    result = wb.Run.load("run")
    assert result.config["credit"] == "tree" and result.summary["after"]["prompts"] == 7
