"""A training pass that reads back the sampling pass's activations gives the plain gradient."""

import copy
from contextlib import ExitStack

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from tests.tiny import plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer
from workbench.wrappers import kernels
from workbench.wrappers.loading import with_lora


def sample(policy, **options):
    env = wb.ChatEnv(["What is 2 + 3?", "What is up?"], group_size=3, **options)
    batch = wb.episodes(env.rollout(policy=policy))
    batch["advantage"] = torch.linspace(-1, 1, len(batch))
    return batch


def assert_plain_gradient(loss, batch):
    """REINFORCE by token, worked out one row at a time on the stock model."""
    model = loss.policy.model
    rows = zip(batch["tokens", "full"], batch["masks", "full"], batch["advantage"], strict=True)
    terms = torch.cat(
        [-a * plain_log_probs(model, ids.clone())[mask.clone()] for ids, mask, a in rows]
    )
    weights = loss.policy.parameters()
    wanted = torch.autograd.grad(terms.mean(), weights, materialize_grads=True)
    model.zero_grad()
    report = loss.backward(batch)
    for weight, gradient in zip(weights, wanted, strict=True):
        found = torch.zeros_like(weight) if weight.grad is None else weight.grad
        torch.testing.assert_close(found, gradient, atol=2e-5, rtol=1e-3)
    return report


@pytest.fixture
def reinforce():
    """Makes a loss whose policy reuses activations until the test ends."""
    objective = wb.Objective(
        surrogate=wb.surrogates.reinforce, aggregation=wb.aggregations.by_token
    )

    def make(policy):
        blocks.enter_context(policy.reusing_activations())
        return wb.GRPOLoss(policy, objective)

    with ExitStack() as blocks:
        yield make


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "mistral", "qwen3_moe", "opt", "falcon", "gemma2"]
)
@pytest.mark.parametrize("budget", [40, 1024])  # The first holds only a part of the tree.
def test_the_gradient_is_the_plain_one(reinforce, family, budget):
    loss = reinforce(tiny_policy(family, token_budget=budget))
    assert assert_plain_gradient(loss, sample(loss.policy))["logprob_gap"] < 1e-4


def test_with_adapters_and_many_turns(reinforce):
    model = with_lora(tiny_model(), 4, 0).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1, generator=torch.Generator().manual_seed(0))
    loss = reinforce(wb.TransformersWrapper(model, tiny_tokenizer(), max_new_tokens=4, seed=0))
    assert_plain_gradient(loss, sample(loss.policy, user=lambda history: "More.", max_turns=3))


@pytest.mark.parametrize("between", ["update", "rollout", "small cache"])
def test_activations_of_other_weights_or_another_tree_are_not_used(reinforce, between):
    loss = reinforce(tiny_policy(cache_tokens=60 if between == "small cache" else 1000))
    batch = sample(loss.policy)
    if between == "update":
        loss.policy.model.model.layers[0].mlp.up_proj.weight.data.mul_(1.5)
    elif between == "rollout":
        sample(loss.policy)
    assert_plain_gradient(loss, batch)


def test_reading_back_saves_arithmetic_until_the_outermost_block_ends(monkeypatch):
    monkeypatch.setattr(kernels, "HAS_VECTORS", False)  # torch counts only its own arithmetic.

    def flops(policy):
        policy.generator.manual_seed(0)
        batch = sample(policy)
        with FlopCounterMode(display=False) as counter:
            wb.GRPOLoss(policy).backward(batch)
        return counter.get_total_flops()

    policy = tiny_policy()
    plain = flops(policy)
    with policy.reusing_activations():
        with policy.reusing_activations():
            tape = policy._tape
        assert flops(policy) < 0.85 * plain
        assert flops(copy.deepcopy(policy)) == plain
    assert tape._heap is None and not tape._stores  # Without waiting for the garbage collector.
    assert flops(policy) == plain


@pytest.mark.parametrize("behind_old_rows", [False, True])
def test_a_model_that_sampled_differently_shows_in_the_gap_and_not_in_the_gradient(
    reinforce, behind_old_rows, monkeypatch
):
    loss = reinforce(tiny_policy(token_budget=150))
    old = sample(loss.policy, system="!")  # These sort first, and fill the first micro-batch.
    loss.policy.version += 1
    with monkeypatch.context() as patch:  # A change that no look at the model can find.
        patch.setattr(torch.nn.functional, "silu", torch.tanh)
        batch = sample(loss.policy, system="~")
    batch = torch.cat([old, batch]) if behind_old_rows else batch
    assert assert_plain_gradient(loss, batch)["logprob_gap"] > 0.05


def test_a_rollout_from_inference_mode_trains(reinforce):
    loss = reinforce(tiny_policy())
    with torch.inference_mode():
        batch = sample(loss.policy)
    assert_plain_gradient(loss, batch.clone().set("advantage", torch.linspace(-1, 1, len(batch))))
    assert_plain_gradient(loss, sample(loss.policy))


def test_a_gradient_hook_still_runs(reinforce):
    loss = reinforce(tiny_policy())
    weight = loss.policy.model.model.layers[0].mlp.up_proj.weight
    weight.register_hook(torch.zeros_like)
    loss.backward(sample(loss.policy))
    assert not weight.grad.any() and loss.policy.model.lm_head.weight.grad.any()
