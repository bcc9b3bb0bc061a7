import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.tiny import tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import HELD_OUT, ROWS, untimed
from workbench.cli.main import main

REWARDS = """
import os, random

def letters(response):
    return sum(c.isascii() and c.isalpha() for c in response) / 4 + random.random() / 10

def half(response):
    return float(sum(response.encode()) % 2)

def low(response):
    return half(response) / 4

def always(response):
    return True

def broken(response):
    return 1 / 0

def nan(response):
    return float("nan")

def needs(difficulty):
    return 1.0

calls = iter(range(10**9))

def mortal(response):
    if next(calls) == int(os.environ.get("DIE_AT", -1)):
        os._exit(9)
    return letters(response)
"""
TRAIN = "train train.jsonl --model model --prompts 2 --group-size 4 --max-new-tokens 4 --lr 1e-2"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_policy().save("model")
    files = {
        "train": ROWS,
        "held": HELD_OUT,
        "empty": [],
        "long": [ROWS[0], {"prompt": "x" * 2000}],
    }
    files |= {"blank": [ROWS[0], {"answer": "3"}], "open": [{"prompt": "Hello"}]}
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("rewards.py").write_text(REWARDS)


def run(command):
    return main(command.split())


def test_correct_judges_the_accuracy_and_is_not_trained_on():
    command = f"{TRAIN} --reward rewards.py:low --steps 2 --eval held.jsonl"
    with pytest.warns(UserWarning, match="--correct answer"):
        assert run(f"{command} --out plain") == 0
    assert run(f"{command} --correct rewards.py:always --out judged") == 0
    plain, judged = wb.Run.load("plain"), wb.Run.load("judged")
    assert (plain.summary["after"]["accuracy"], judged.summary["after"]["accuracy"]) == (0, 1)
    assert [row["reward"] for row in plain.metrics] == [row["reward"] for row in judged.metrics]


def test_a_file_that_gives_the_reward_and_the_judge_is_run_once(capsys):
    Path("both.py").write_text(REWARDS + "print('loading a model')")
    assert run(f"{TRAIN} --reward both.py:low --correct both.py:always --steps 1") == 0
    assert capsys.readouterr().out.count("loading a model") == 1


def test_train_reports_and_saves(capsys):
    assert (
        run(f"{TRAIN} --reward rewards.py:half --steps 5 --eval held.jsonl --kl 0.1 --out r") == 0
    )
    summary, printed = wb.Run.load("r").summary, capsys.readouterr().out
    for when in ("before", "after"):
        assert re.search(
            rf"{when} +{summary[when]['accuracy']:.1%} \({summary[when]['low']:.1%}", printed
        )
        assert repr(summary[when]["examples"][0]["reply"]) in printed
    assert Path("r/learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert (
        run(
            "eval held.jsonl --model r/model --baseline model "
            "--reward rewards.py:half --max-new-tokens 4"
        )
        == 0
    )
    gain = summary["after"]["accuracy"] - summary["before"]["accuracy"]
    assert f"Difference {gain:+.1%}" in capsys.readouterr().out


def test_with_no_evaluation_data_the_summary_is_null():
    assert run(f"{TRAIN} --steps 1") == 0
    (folder,) = Path("runs").iterdir()
    assert json.loads((folder / "summary.json").read_text()) == {"before": None, "after": None}


def test_a_killed_process_resumes_bit_for_bit(monkeypatch):
    command = f"{TRAIN} --reward rewards.py:mortal --steps 6 --kl 0.1 --checkpoint-every 3"
    assert run(f"{command} --out whole") == 0
    with monkeypatch.context() as patch:
        patch.setenv("DIE_AT", str(4 * 8 + 3))
        patch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
        killed = subprocess.run(
            [sys.executable, "-m", "workbench", *command.split(), "--out", "cut"]
        )
    assert killed.returncode == 9 and len(wb.Run.load("cut").metrics) == 4
    assert run(f"{command} --out cut --resume") == 0
    assert untimed(wb.Run.load("cut")) == untimed(wb.Run.load("whole"))
    saved = [load_file(f"{name}/model/model.safetensors") for name in ("cut", "whole")]
    torch.testing.assert_close(*saved, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("missing.jsonl", "missing.jsonl"),
        ("empty.jsonl", "empty.jsonl is empty"),
        ("blank.jsonl", "(?i)line 2"),
        ("open.jsonl", "no answers.*--answer-column"),
        ("long.jsonl", r"prompts\[1\].*context is 1024"),
        ("train.jsonl --eval long.jsonl", r"prompts\[1\].*context is 1024"),
        ("train.jsonl --model ./nowhere", "no model folder ./nowhere"),
        ("train.jsonl --model .", "cannot be loaded"),
        ("train.jsonl --model base", "no chat template"),
        ("train.jsonl --reward rewards", "FILE.py:FUNCTION"),
        ("train.jsonl --correct answer", "Leave out --correct"),
        ("train.jsonl --reward rewards.py:low --correct yes", "--correct must be"),
        ("open.jsonl --reward rewards.py:low --correct answer", "no answers.*--answer-column"),
        ("train.jsonl --reward other.py:f", "no reward file other.py"),
        ("train.jsonl --reward rewards.py:f", "no function 'f'. It has: letters, half"),
        ("train.jsonl --reward rewards.py:needs", "takes 'difficulty'"),
        ("train.jsonl --reward rewards.py:nan", "nan returned nan for row 0"),
        ("train.jsonl --reward rewards.py:broken", r"(?s)rewards.py.*1 / 0.*ZeroDivisionError"),
        ("train.jsonl --steps 0", "--steps must be 1 or more"),
        ("train.jsonl --temperature 0", "temperature above 0"),
        ("train.jsonl --group-size 1", "--group-size must be 2 or more"),
        ("train.jsonl --lora -1", "--lora must be 1 or more"),
        ("train.jsonl --dtype float16", "underflow in float16"),
        ("train.jsonl --device meta", "device 'meta' cannot be used"),
        ("train.jsonl --eval-every 2", "needs held-out prompts"),
        ("train.jsonl --model cut", "'cut' cannot be loaded"),
        ("train.jsonl --resume", "no run folder"),
        ("train.jsonl --out rewards.py", "cannot be made a folder"),
        ("train.jsonl --out model", "already holds"),
    ],
)
def test_bad_input_gets_a_short_message_and_writes_nothing(change, message, capsys):
    wb.TransformersWrapper(tiny_model(), tiny_tokenizer(None)).save("base")
    tiny_policy().save("cut")
    os.truncate("cut/model.safetensors", 5000)
    before = {path for path in Path().rglob("*") if path.is_file()}
    capsys.readouterr()
    assert run(f"train --model model --max-new-tokens 2 --steps 1 --out r {change}") == 1
    error = capsys.readouterr().err
    assert re.search(message, error), error
    assert len(error.split("error: ")[-1].splitlines()) <= 3
    assert before == {p for p in Path().rglob("*") if p.is_file() and p.suffix != ".pyc"}


def test_a_bad_setting_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        run("train train.jsonl --lr -1")
    assert "lr must be 0 or more" in capsys.readouterr().err


def test_data_prints_rows(capsys):
    assert run("data held.jsonl") == 0
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    assert first == {"messages": [{"role": "user", "content": "held out 0"}], "answer": "0"}


def test_check_exits_with_1_if_training_would_be_wrong(capsys):
    assert run("check model") == 0
    assert "can be trained" in capsys.readouterr().out
    wb.TransformersWrapper(tiny_model(vocab_size=200), tiny_tokenizer()).save("small")
    assert run("check small") == 1


def test_eval_warns_of_prompts_that_were_trained_on(capsys):
    with pytest.warns(UserWarning, match="7 of 7 evaluation prompts"):
        run("eval train.jsonl --train train.jsonl --model model --samples 4 --max-new-tokens 2")
    assert "pass@4" in capsys.readouterr().out


def test_importing_is_light():
    heavy = "{'transformers', 'matplotlib', 'ipywidgets', 'vllm', 'ray'}"
    code = (
        f"import sys, workbench as wb; wb.ChatEnv, wb.kl.k3; assert not {heavy} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
