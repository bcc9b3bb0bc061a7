"""Each notebook that loads a model runs on the device, with a tiny random model in its place."""

import ast
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.tiny import tiny_model, tiny_tokenizer

# The others, on envs and on off-policy RL, keep to the CPU on any machine.
NOTEBOOKS = [
    path
    for path in sorted(Path(__file__).parents[3].glob("notebooks/*.py"))
    if "from_pretrained" in path.read_text("utf-8")
]
# These hold only for a model that earns some reward. They are still evaluated, but may be false.
# Every other assertion must hold, and `make test-notebooks` holds the real model to these too.
NEED_SKILL = {
    "01": {"mine.norm() > 0"},
    "13": {"any((row.any() for row in by_hand))"},
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A working folder whose subfolders have the names of hub models, and are found first."""
    folder, model = tmp_path_factory.mktemp("hub"), tiny_model(num_hidden_layers=1)
    model.config.max_position_embeddings = 4096  # A token is one byte.
    stand_ins = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": model,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
            AutoModelForSequenceClassification.from_config(tiny_model().config)
        ),
    }
    for name, each in stand_ins.items():
        each.save_pretrained(folder / name)
        tiny_tokenizer().save_pretrained(folder / name)
    return folder


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(card, hub, monkeypatch, path):
    source = path.read_text("utf-8")
    if "start_ray" in source and card.mode != "cuda":
        pytest.skip("Ray is slow to start, and its workers lack the device, so one mode will do.")
    tree, excused = ast.parse(source), set(NEED_SKILL.get(path.name[:2], ()))
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) and (claim := ast.unparse(node.test)) in excused:
            node.test = ast.BoolOp(ast.Or(), [node.test, ast.Constant(True)])
            excused.remove(claim)
    assert not excused, "The notebook no longer asserts this. Take it out of NEED_SKILL."

    monkeypatch.chdir(hub)
    monkeypatch.setenv("WORKBENCH_SHORT", "1")
    torch.manual_seed(0)
    with plt.rc_context():
        exec(compile(ast.fix_missing_locations(tree), path, "exec"), {"__name__": "__main__"})
    plt.close("all")
    assert card.attention, "No model ran on the device."
    assert not card.copies_from_freed
