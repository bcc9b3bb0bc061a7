"""A model with no chat template trains, by the fixes that its error names."""

import json

import pytest
import torch

import workbench as wb
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.setups import HELD_OUT, ROWS, make_trainer, weights
from workbench.cli.main import main

TRAIN = (
    "train train.jsonl --model base --reward rewards.py:letters --prompts 2 --group-size 4 "
    "--max-new-tokens 4 --lr 1e-2 --steps 2 --eval held.jsonl --out run"
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wb.TransformersWrapper(tiny_model(), tiny_tokenizer(None)).save("base")
    for name, rows in {"train": ROWS, "held": HELD_OUT}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "rewards.py").write_text(
        "def letters(response):\n    return float(sum(response.encode()) % 2)\n"
    )


def test_the_flag_that_the_error_names_trains_and_resumes(capsys):
    assert main(TRAIN.split())
    assert "--input-mode text" in capsys.readouterr().err
    assert not main([*TRAIN.split(), "--input-mode", "text"])
    assert not main(["train", "--resume", "--out", "run", "--steps", "3"])
    episode = wb.Run.load("run").rollout(3)[0]
    prompt = episode["tokens", "full"][~episode["masks", "full"]]
    assert tiny_tokenizer().decode(prompt) in [row["prompt"] for row in ROWS]
    start, end = map(wb.TransformersWrapper.from_pretrained, ("base", "run/model"))
    assert not torch.equal(weights(start), weights(end))


def test_the_same_flag_evaluates(capsys):
    command = "eval held.jsonl --model base --reward rewards.py:letters --max-new-tokens 4"
    assert not main([*command.split(), "--input-mode", "text"])
    assert f"on {len(HELD_OUT)} prompts" in capsys.readouterr().out


def test_the_argument_that_the_error_names_trains():
    with pytest.raises(ValueError, match="input_mode='text'"):
        make_trainer(policy=wb.TransformersWrapper.from_pretrained("base"))
    policy = wb.TransformersWrapper.from_pretrained("base", input_mode="text", max_new_tokens=4)
    assert make_trainer(policy=policy).train(1, progress=False).metrics[0]["grad_norm"] > 0
