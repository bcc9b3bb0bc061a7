import pytest
import torch

import workbench as wb
from tests.tiny import tiny_policy


def failed(policy):
    return [finding.name for finding in wb.check(policy) if finding.status == "fail"]


def test_a_sampler_that_differs_from_the_trainer_fails():
    policy = tiny_policy()
    policy.log_probs = lambda *rows, honest=policy.log_probs: honest(*rows, temperature=2.0)
    assert failed(policy) == ["log-probs"]


def test_broken_weights_are_a_finding_and_not_a_crash():
    policy = tiny_policy()
    policy.model.model.norm.weight.data.fill_(torch.nan)
    assert failed(policy) == ["log-probs"]


def test_what_cannot_be_checked_is_named():
    policy = tiny_policy()
    for model, options in ((policy.model, {}), (policy, {"inline_tools": True})):
        with pytest.raises(TypeError, match="hub id or a folder"):
            wb.check(model, **options)
