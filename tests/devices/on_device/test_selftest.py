"""``workbench selftest`` passes on a sound device, and fails on one with a wrong kernel."""

import pytest
import torch

from tests.devices.simulation.operators import on_host
from tests.tiny import tiny_model, tiny_tokenizer
from workbench.training.selftest import SelfTest
from workbench.wrappers import head

ATTENTION_BACKWARD = "_scaled_dot_product_flash_attention_for_cpu_backward"
GRADIENTS = {"gradient", "gradient, checkpointed", "gradient of LoRA"}
SCORES = {"sampling over two turns", "scoring on the tree", "scoring, padded"}


@pytest.fixture
def checks(tmp_path, monkeypatch):
    # The plan allows for a whole chunk of logits, which would dwarf a tiny model.
    monkeypatch.setattr(head, "_CHUNK", 2**14)
    tiny_model().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    return SelfTest(str(tmp_path))


def test_a_sound_device_passes(card, checks):
    rows = list(checks)
    print(*rows, sep="\n")
    others = [(row.name, row.result) for row in rows if row.result != "ok"]
    assert others == [("memory plan", "skipped")] * (card.mode == "mps")
    assert any(row.precision == "bfloat16" for row in rows) == (card.mode == "cuda")


@pytest.mark.parametrize(
    ("mode", "kernel", "dtype", "factor", "failing"),
    [
        ("mps", "silu", torch.float32, 1.01, SCORES | GRADIENTS),
        ("t4", ATTENTION_BACKWARD, torch.float32, 1.01, GRADIENTS),
        ("cuda", ATTENTION_BACKWARD, torch.bfloat16, 1.5, GRADIENTS),
    ],
)
def test_a_wrong_kernel_fails_the_rows_that_use_it(
    card, checks, mode, kernel, dtype, factor, failing
):
    if card.mode != mode:
        pytest.skip(f"This is for {mode}.")

    def spoil(op, args, _):
        if op.overloadpacket.__name__ == kernel and args[0].dtype == dtype:
            on_host(args[0]).mul_(factor)

    card.watchers.append(spoil)
    failed = [row for row in checks if row.result == "FAILED"]
    print(*failed, sep="\n")
    assert {row.name for row in failed} == failing
    assert all(row.gap > row.limit and row.precision in str(dtype) for row in failed)
