"""The examples of the README and the manual work, with a tiny model in place of the hub's."""

import csv
import json
import os
import re
import sys
from functools import partial, wraps
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.manual import pages
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.setups import correct
from workbench.cli import main as cli
from workbench.cli import resuming
from workbench.cli.options import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
FILES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in FILES
    if not {"_build", "tutorials"} & set(path.relative_to(ROOT).parts)
}
EXAMPLES = {name: list(pages.examples(text)) for name, text in PAGES.items()}
ROWS = [{"prompt": f"What is {i} + 4?", "answer": str(i + 4)} for i in range(232)]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = tiny_model(max_position_embeddings=4096)
    # With so many stop tokens, a reply is a few tokens long whatever max_new_tokens is.
    model.generation_config.eos_token_id = [1, *range(200, 258)]
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def given(model_folder, tmp_path, monkeypatch):
    """The names that a page may take for granted."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # For Ray's actors.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    train = wb.Loop.train

    def train_briefly(loop, steps, progress=True):
        return train(loop, min(steps, len(loop.run.metrics) + pages.STEPS), progress)

    monkeypatch.setattr(wb.Loop, "train", train_briefly)
    policy = wb.TransformersWrapper.from_pretrained(
        model_folder, max_new_tokens=8, inline_tools=True, seed=0
    )
    rows = wb.load_prompts(ROWS[:16])
    env = wb.ChatEnv(rows, 4, 4).append_transform(wb.Reward(correct))
    rollout = env.rollout(policy=policy)
    yield {
        "wb": wb,
        "torch": torch,
        "TensorDict": TensorDict,
        "Path": Path,
        "partial": partial,
        "MODEL": str(model_folder),
        "policy": policy,
        "optimizer": torch.optim.AdamW(policy.parameters()),
        "rows": rows,
        "prompts": rows,
        "held_out": wb.load_prompts(ROWS[16:20]),
        "correct": correct,
        "env": env,
        "rollout": rollout,
        "batch": wb.episodes(rollout),
    }
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()


def write_data(path):
    """Pairs or questions, as the name suggests. A held-out file is short, and has other rows."""
    rows = ROWS[-8:] if re.search("test|held", path.name) else ROWS[:-8]
    if "solved" in path.name:  # These open every prompt.
        rows = [{"prompt": "What is 1 + 1?", "answer": "2"}]
    if "pairs" in path.name:
        rows = [{"prompt": r["prompt"], "chosen": r["answer"], "rejected": "No."} for r in rows]
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("page", [name for name in PAGES if EXAMPLES[name]])
def test_the_examples_of_a_page_run(page, given):
    code = "\n".join(block.code for block in EXAMPLES[page])
    # A folder that has a hub model's name is loaded in its place, by Ray's actors too.
    models = re.findall(r"(?:HuggingFaceTB|Qwen)/[\w.-]+", code)
    for name in {DEFAULT_MODEL, "MODEL", "BASE", *models}:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(given["MODEL"])
    for name in set(re.findall(r"(?<![\w/-])[\w-]+\.(?:jsonl|csv)\b", code)):
        write_data(Path(name))
    pages.run(PAGES[page], str(ROOT / page), given)


@pytest.fixture
def only_parsing(monkeypatch, tmp_path):
    """The command line reads its arguments as usual, but its commands do nothing."""
    monkeypatch.chdir(tmp_path)

    def without_effect(name, command, arguments):
        return resuming.remembering(name, wraps(command)(lambda *_, **__: 0), arguments)

    monkeypatch.setattr(cli, "remembering", without_effect)


@pytest.mark.parametrize("page", PAGES)
def test_the_other_commands_and_the_names_of_a_page_exist(page, only_parsing):
    lines = [line for b in EXAMPLES[page] if b.why_not_run for _, line in b.commands()]
    assert [line for line in lines if pages.exit_status(line)] == []
    assert pages.unknown_names(PAGES[page]) == []


@pytest.mark.parametrize("page", PAGES)
def test_the_tests_and_benchmarks_that_a_page_names_exist(page):
    files = re.findall(r"\btests/[a-z\d_/]+(?:\.py|\.sh)?", PAGES[page])
    files += [m.replace(".", "/") + ".py" for m in re.findall(r"-m (tests[\w.]+\w)", PAGES[page])]
    assert [name for name in files if not (ROOT / name).exists()] == []


def test_few_examples_are_not_run():
    shown = [block for blocks in EXAMPLES.values() for block in blocks if not block.is_set_up]
    skipped = [block for block in shown if block.why_not_run]
    marks = sum(len(re.findall("^ *<!-- not run", text, re.M)) for text in PAGES.values())
    assert len(skipped) == marks, "A 'not run' mark is malformed, or is not above an example."
    assert len(skipped) < len(shown) / 6


def test_a_page_shares_its_names_and_its_loops_are_cut_short():
    text = (
        "<!-- set-up\nseen = [start]\n-->\n"
        "```python\nfor i in range(100):\n    seen.append(i)\n```\n"
        "<!-- not run: It needs a GPU. -->\n```python\nseen.clear()\n```\n"
    )
    assert pages.run(text, "page.md", {"start": 7})["seen"] == [7, 0, 1]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\n1 / 0\n```", ZeroDivisionError),
        ("```python\n>>> 1 + 1\n3\n```", AssertionError),
        ("<!-- not run: It needs a GPU. -->\n```python\nf(\n```", SyntaxError),
        ("```sh\nworkbench data nowhere.jsonl\n```", AssertionError),
        ("```console\n$ workbench demo --stepz 3\n```", AssertionError),
        ("```python\nimport workbench as wb\nstart\n```", NameError),
    ],
)
def test_a_wrong_example_fails(text, error):
    with pytest.raises(error):
        pages.run(text, "page.md", {"start": 7})


def test_a_wrong_command_or_name_is_found(only_parsing):
    text = (
        "```sh\nA=1 .venv/bin/workbench demo --steps 3 && workbench demo \\\n  --stepz 3  # x\n"
        "torchrun -m workbench trian\ncd workbench && make\n```\n`wb.show`, `wb.credit.by_tre`"
    )
    (block,) = pages.examples(text)
    assert [pages.exit_status(line) for _, line in block.commands()] == [0, 2, 2]
    assert pages.unknown_names(text) == ["credit.by_tre"]
