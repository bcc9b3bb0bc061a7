"""The trial pass and the plan on a CPU. The simulated device has the tests of their accuracy."""

import pytest
import torch

from tests.tiny import FAMILIES, tiny_model, tiny_policy
from workbench._base.devices import is_out_of_memory
from workbench.wrappers import memory, trial

RECURRENT = ("lfm2", "qwen3_next", "qwen3_5")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_trial_foretells_what_a_longer_pass_keeps(family):
    model = tiny_model(family)
    token, once = trial.saved(model, None, family in RECURRENT)
    length = 192 if family in RECURRENT else 16  # Attention that keeps its scores grows faster.
    assert once + length * token == pytest.approx(trial._in_pass(model, None, length), rel=0.1)


def test_the_trial_runs_once_for_a_model_as_it_is():
    policy, passes = tiny_policy(token_budget=64), []
    policy.model.model.norm.register_forward_hook(lambda *_: passes.append(1))
    first = policy.plan_memory().needs.token
    assert policy.plan_memory().needs.token == first and len(passes) == 2
    policy.model.get_input_embeddings().requires_grad_(False)
    policy.model.model.layers[0].requires_grad_(False)
    assert policy.plan_memory().needs.token < first


def test_a_model_that_fails_the_trial_or_has_an_odd_config_still_gets_a_plan():
    def no_gradients(*_):
        assert not torch.is_grad_enabled()

    model = tiny_model()
    usual = memory.Needs.of(model, None, False)
    model.model.norm.register_forward_hook(no_gradients)
    vars(model.config).update(num_key_value_heads=[2, 2], head_dim=None)
    guessed = memory.Needs.of(model, None, False)
    assert guessed.optimizer == usual.optimizer
    assert guessed.token == pytest.approx(usual.token, rel=0.5)


def test_each_way_of_running_out_is_known():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)
    assert is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))
