import itertools

import pytest
import torch
from tensordict import TensorDict

import workbench as wb

FLAGS = ["keep_other", "exclude_reward", "exclude_done", "exclude_action"]


def record(prefix):
    def part(value, *names):
        return {(*prefix, name): torch.full((1,), value) for name in names}

    outcome = part(1, "observation", "reward", "done") | {("deep", "new"): torch.ones(1)}
    root = part(0, "observation", "action", "done", "other") | {("deep", "old"): torch.zeros(1)}
    return TensorDict(root | {"next": TensorDict(outcome)})


@pytest.mark.parametrize("prefix", [(), ("agent",)])
@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)))
def test_every_form_equals_torchrl(prefix, flags):
    theirs = pytest.importorskip("torchrl.envs.utils").step_mdp
    options = dict(zip(FLAGS, flags, strict=True))
    options |= {f"{k}_keys": [(*prefix, k)] for k in ("action", "reward", "done") if prefix}
    ours, expected = wb.step_mdp(record(prefix), **options), theirs(record(prefix), **options)
    assert dict(ours.items(True, True)) == dict(expected.items(True, True))


def test_writing_into_the_result_leaves_the_record_alone():
    td = record(())
    out = wb.step_mdp(td, keep_other=False)
    assert set(out.keys(True, True)) == {"observation", "done", ("deep", "new")}
    out["deep", "added"] = torch.ones(1)
    assert list(td["next", "deep"].keys()) == ["new"]


def test_it_needs_a_step():
    with pytest.raises(KeyError, match=r"env\.step first"):
        wb.step_mdp(TensorDict(observation=1))
