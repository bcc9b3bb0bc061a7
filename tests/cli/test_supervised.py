"""``workbench sft`` and ``workbench dpo``."""

import json
import os
from dataclasses import fields
from pathlib import Path

import pytest

import workbench as wb
from tests.tiny import tiny_policy
from tests.training.setups import untimed
from workbench.cli.main import main
from workbench.cli.supervised import DataSettings
from workbench.training.batches import SHARED_SETTINGS

TABLE = [[f"Is {n} a number?", "yes", "never"] for n in range(6)]
READING = "--columns task,chosen,rejected --prompt-template Q:{task}"
OWN = {"sft": "--answer-column chosen --turns last", "dpo": "--beta 0.3 --loss ipo"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_policy().save("model")
    for name, rows in [("train.csv", TABLE[:4]), ("held.csv", TABLE[4:])]:
        Path(name).write_text("".join(",".join(row) + "\n" for row in rows))


def run(command):
    return main(command.split())


@pytest.mark.parametrize("name", OWN)
def test_a_command_trains_as_its_trainer_does_and_resumes_with_no_flags(name, capsys):
    flags = f"{READING} {OWN[name]} --lr 1e-2 --seed 3 --batch-size 3 --lora 2 --eval held.csv"
    assert run(f"{name} train.csv --model model {flags} --steps 1 --out r") == 0
    os.chdir("r")
    assert run(f"{name} --resume --out . --steps 3") == 0
    assert run(f"{name} --resume --out .") == 0

    policy = wb.TransformersWrapper.from_pretrained("../model", lora=2, seed=3)
    pairs = [{"prompt": f"Q:{task}", "chosen": a, "rejected": b} for task, a, b in TABLE]
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]
    options = dict(lr=1e-2, seed=3, batch_size=3)
    if name == "sft":
        trainer = wb.SFTTrainer(policy, rows[:4], eval_rows=rows[4:], **options)
    else:
        trainer = wb.DPOTrainer(policy, pairs[:4], 0.3, loss="ipo", eval_pairs=pairs[4:], **options)
    expected, found = trainer.train(3, progress=False), wb.Run.load(".")
    assert untimed(found) == untimed(expected) and found.summary == expected.summary
    assert f"{expected.summary['after']['eval_loss']:.3g} after" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"sft train.csv {READING}", "--answer-column NAME"),
        (f"dpo train.csv {READING} --answer-column chosen", "no answer column"),
        ("dpo train.csv --columns task,good,bad", "both 'chosen' and 'rejected'"),
        ("dpo train.csv --batch-size 0", "--batch-size must be 1 or more"),
        ("sft train.csv --keep-best", "Add --eval"),
        ("sft train.csv --schedule cosine", "needs decay_steps"),
    ],
)
def test_bad_input_is_explained_before_a_model_is_loaded(command, message, capsys):
    assert run(f"{command} --model nowhere") == 1
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_a_doubt_about_the_data_is_said_once(capsys, recwarn):
    Path("marked.jsonl").write_text(json.dumps({"prompt": "[INST] Hi", "completion": "Yo"}))
    assert run("sft marked.jsonl --model model --steps 1") == 0
    assert capsys.readouterr().err.count("templated twice") == 1
    assert not [each for each in recwarn if "templated twice" in str(each.message)]


def test_every_setting_of_the_trainers_is_a_flag():
    assert {field.name for field in fields(DataSettings)} == {"batch_size", *SHARED_SETTINGS}
