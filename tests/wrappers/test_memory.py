"""The trial pass and the plan on a CPU. The simulated device has the tests of their accuracy."""

import itertools

import pytest
import torch

import workbench as wb
from tests.tiny import FAMILIES, tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import make_trainer
from tests.transforms.test_reward_model import classifier
from workbench._base.devices import is_out_of_memory
from workbench.wrappers import memory, trial
from workbench.wrappers.tree.model import TreeModel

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


PAIRS = [{"prompt": x * 40, "chosen": "yes", "rejected": "no"} for x in "abcdefgh"]
WRITTEN = [{"prompt": x * 40, "answer": "yes"} for x in "abcdefgh"]
TRAINERS = {
    "grpo": lambda policy: make_trainer(policy=policy, kl=0.1, minibatches=2, lr=1e-6),
    "sft": lambda policy: wb.SFTTrainer(policy, WRITTEN),
    "dpo": lambda policy: wb.DPOTrainer(policy, PAIRS),
    "reward": lambda _: wb.RewardTrainer(
        wb.RewardModel(classifier(), tiny_tokenizer(), token_budget=64), PAIRS
    ),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_a_step_that_runs_out_midway_gives_the_same_gradient(name, monkeypatch):
    """The second training pass fails, when the first has already added its gradient."""

    def step(failing):
        policy, passes = tiny_policy(max_new_tokens=4, token_budget=64), itertools.count(1)
        trainer = TRAINERS[name](policy)

        def hidden(*args, stock=TreeModel.hidden):
            if torch.is_grad_enabled() and next(passes) == failing:
                raise torch.OutOfMemoryError("out of memory")
            return stock(*args)

        with monkeypatch.context() as patch:
            patch.setattr(TreeModel, "hidden", hidden)
            loss = trainer.step()["loss"]
        assert trainer.policy.gradient_checkpointing == bool(failing)
        return loss, [weight.grad for weight in trainer.policy.parameters()]

    torch.testing.assert_close(step(2), step(None), atol=1e-5, rtol=1e-4)


def test_the_trial_compiles_nothing():
    def refuse(*_):
        pytest.fail("The trial was compiled.")

    model = tiny_model()
    assert trial.saved(torch.compile(model, backend=refuse), None, False) == trial.saved(
        model, None, False
    )


def test_each_way_of_running_out_is_known():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)
    assert is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))
