"""tests/devices/on_device/test_selftest.py runs it on a device, with wrong kernels too."""

import pytest
import torch

from tests.tiny import tiny_policy
from workbench.cli.selftest import selftest
from workbench.training.grpo import GRPO
from workbench.training.selftest import SelfTest


def results(printed):
    cells = [line.split("|") for line in printed.splitlines() if line.startswith("|")][2:]
    return {row[1].strip(): row[5].strip() for row in cells}


@pytest.mark.parametrize(("family", "tree"), [("llama", "ok"), ("bloom", "skipped")])
def test_the_cpu_passes(tmp_path, capsys, family, tree):
    tiny_policy(family).save(tmp_path)
    status = selftest("cpu", str(tmp_path))
    found = results(printed := capsys.readouterr().out)
    assert status == 0, printed
    assert (found.pop("scoring on the tree"), found.pop("memory plan")) == (tree, "skipped")
    assert list(found.values()) == ["ok"] * 7
    assert f"torch {torch.__version__}" in printed


def test_an_error_a_nan_and_a_lost_optimiser_each_fail_their_own_row(tmp_path, capsys, monkeypatch):
    def lacking(_):
        raise NotImplementedError("There is no such kernel.")

    def forgetting(self, state, stock=GRPO.load_state_dict):
        stock(self, state)
        self.optimizer.state.clear()

    monkeypatch.setattr(SelfTest, "_sampling", lacking)
    monkeypatch.setattr(SelfTest, "_returns", lambda _: torch.nan)
    monkeypatch.setattr(GRPO, "load_state_dict", forgetting)
    tiny_policy().save(tmp_path)
    assert selftest("cpu", str(tmp_path)) == 1
    printed = capsys.readouterr().out
    failed = [name for name, result in results(printed).items() if result == "FAILED"]
    assert failed == [
        "sampling over two turns",
        "step, save, resume, step",
        "replay buffer and gae",
    ]
    assert "There is no such kernel." in printed and "3 of 8 checks FAILED." in printed


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="cannot be used"):
        selftest("cuda:99")
