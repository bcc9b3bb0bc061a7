"""The memory plan, against what the simulated device counts."""

import gc
import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

import workbench as wb
from tests.tiny import STOP, tiny_model, tiny_policy, tiny_tokenizer
from workbench.wrappers import loading, memory, probe

GIB = 2**30
# Qwen2.5's sizes: width, inner width, layers, heads, key heads, words, and tied embeddings.
SIZES = {
    "0.5B": (896, 4864, 24, 14, 2, 151936, True),
    "1.5B": (1536, 8960, 28, 12, 2, 151936, True),
    "7B": (3584, 18944, 28, 28, 4, 152064, False),
}
NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
NAMES += ("num_key_value_heads", "vocab_size", "tie_word_embeddings")


def rewarded(prompts, **options):
    rewards = itertools.cycle([0.0, 1.0, 0.5])
    env = wb.ChatEnv(prompts, prompts_per_batch=len(prompts), **options)
    return env.append_transform(wb.Reward(lambda: next(rewards)))


@pytest.fixture
def fake(card, monkeypatch):
    """Loads a model of a real size, with fake weights, on a card with so many GiB."""

    def load(name, dtype, frozen):
        config = Qwen2Config(**dict(zip(NAMES, SIZES[name], strict=True)), eos_token_id=STOP)
        card.capacity, capacity = 2**40, card.capacity
        with torch.device("sim"):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        card.capacity = capacity
        return model, tiny_tokenizer()

    def make(name, gib, lora=None):
        gc.collect()
        card.is_hollow, card.capacity = True, card.used + gib * GIB
        return wb.TransformersWrapper.from_pretrained(name, lora=lora, max_new_tokens=2, seed=0)

    monkeypatch.setattr(loading, "load", load)
    monkeypatch.setattr(memory, "refuse_loading", lambda *_: None)  # It is on the card already.
    # Fake tensors have no values that a probe could compare.
    monkeypatch.setattr(probe, "choose_route", lambda *_: probe.Route("tree", linear_head=True))
    return make


@pytest.mark.parametrize(
    ("mode", "name", "lora", "gib"),
    [
        ("cuda", "0.5B", None, 15),
        ("cuda", "0.5B", None, 11),  # This one needs gradient checkpointing.
        ("cuda", "1.5B", 16, 15),
        ("cuda", "7B", 16, 24),
        ("t4", "0.5B", None, 15),
        ("t4", "1.5B", 16, 15),
    ],
)
def test_models_of_real_sizes_fit_as_planned(card, fake, caplog, mode, name, lora, gib):
    if card.mode != mode:
        pytest.skip(f"This is for {mode}.")
    policy = fake(name, gib, lora)
    plan = policy.plan_memory()
    length = min(plan.token_budget, 512) - 24  # With the template, these prompts fill a pass.
    prompts = [chr(65 + row) * length for row in range(max(plan.token_budget // 512, 1))]
    trainer = wb.GRPOTrainer(policy, rewarded(prompts, group_size=2))
    for weight in policy.parameters():
        weight.grad = torch.zeros_like(weight)
    trainer.optimizer.step()  # As in any step but the first, Adam's state is there already.
    card.clear()
    others = card.capacity - gib * GIB
    assert trainer.step()["grad_norm"] > 0
    peak = card.peak - others
    print(f"{name} lora={lora} on {mode}: {plan} The peak was {peak / GIB:.1f} GiB.")
    assert "ran out of memory" not in caplog.text
    assert plan.peak == pytest.approx(peak, rel=0.2)


def test_what_cannot_fit_is_refused_with_what_would(card, fake):
    policy = fake("1.5B", 15)
    with pytest.raises(MemoryError, match=r"(?s)at least 2\d\.\d GiB.*15\.0 GiB.*--lora 16"):
        wb.GRPOTrainer(policy, rewarded(["a"]))
    assert policy.token_budget >= 1024  # It can still score, as a teacher does.


def test_a_model_that_is_larger_than_the_device_is_refused_at_loading(card, tmp_path):
    tiny_policy().save(tmp_path)
    card.capacity = card.used + 50_000
    with pytest.raises(MemoryError, match="Loading this model needs"):
        wb.TransformersWrapper.from_pretrained(tmp_path)


def test_a_frozen_base_is_held_in_bfloat16_where_the_device_has_it(card, tmp_path):
    def dtypes(policy):
        return {(weight.requires_grad, weight.dtype) for weight in policy.model.parameters()}

    base = torch.bfloat16 if card.mode == "cuda" else torch.float32
    tiny_policy().save(tmp_path / "base")
    policy = wb.TransformersWrapper.from_pretrained(tmp_path / "base", lora=2, max_new_tokens=2)
    wb.GRPOTrainer(policy, rewarded(["a"]), out=tmp_path / "run", kl=0.1).train(1, progress=False)
    again = wb.TransformersWrapper.from_pretrained(tmp_path / "run/model")
    assert dtypes(policy) == dtypes(again) == {(False, base), (True, torch.float32)}
    assert all(map(torch.equal, policy.parameters(), again.parameters()))
    asked = wb.TransformersWrapper.from_pretrained(tmp_path / "base", lora=2, dtype="float32")
    assert {dtype for _, dtype in dtypes(asked)} == {torch.float32}


def step_on(card, share=None):
    """One step's trainer and gradient, with this many bytes beside the model and the optimiser."""
    model = tiny_model().to("sim")
    options = dict(max_new_tokens=2, token_budget=1024, cache_tokens=1024, seed=0)
    policy = wb.TransformersWrapper(model, tiny_tokenizer(), **options)
    env = rewarded([letter * 100 for letter in "abcdef"], group_size=2)
    trainer = wb.GRPOTrainer(policy, env, kl=0.1, entropy=0.01)
    gc.collect()
    card.clear()
    before = card.used
    if share is not None:
        card.capacity = before + share
    trainer.step()
    gradient = torch.cat([weight.grad.cpu().flatten() for weight in policy.parameters()])
    return policy, gradient, card.peak - before


def test_running_out_of_memory_tries_again_with_less_and_gives_the_same_gradient(card, caplog):
    _, wanted, peak = step_on(card)
    policy, found, _ = step_on(card, share=peak // 5)
    assert "ran out of memory. Trying again" in caplog.text
    assert policy.gradient_checkpointing and policy.token_budget < 1024
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-4)


def test_when_nothing_is_small_enough_the_user_is_told(card):
    with pytest.raises(MemoryError, match="one row in each pass"):
        step_on(card, share=100_000)
