"""Whichever path a model takes, it gives a plain one-row forward pass."""

import logging

import pytest
import torch
from transformers.models.falcon import modeling_falcon

import workbench as wb
from tests.tiny import FAMILIES, WORDS, plain_log_probs, tiny_model, tiny_tokenizer

PADDED = {"falcon_alibi", "bloom", "mpt", "gpt_neo", "lfm2", "qwen3_next", "qwen3_5"}
if not hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):  # As in transformers 5.16.
    PADDED.add("falcon")


def branching_prompts(trunk=70):
    """Longer than a block and than every window; one repeated, one a prefix of the others."""
    ids = torch.randint(2, WORDS, (trunk + 30,), generator=torch.Generator().manual_seed(0))
    ids[4] = 1  # The pad id, as a real token.
    first = ids[: trunk + 9]
    return [first, torch.cat([ids[:trunk], ids[-14:]]), first, ids[:11], ids[-3:]]


def assert_plain(policy, prompts, limits, tolerance=3e-5):
    model, temperature = policy.model, policy.temperature
    samples = policy.sample(prompts, limits)
    rows = [torch.cat([p, s.tokens]) for p, s in zip(prompts, samples, strict=True)]
    masks = [torch.arange(len(r)) >= len(p) for r, p in zip(rows, prompts, strict=True)]
    scored = policy.log_probs(rows, masks)
    model.eval()
    wanted = [plain_log_probs(model, r, temperature) * m for r, m in zip(rows, masks, strict=True)]
    for sample, mask, got, want in zip(samples, masks, scored, wanted, strict=True):
        torch.testing.assert_close(sample.log_probs, want[mask], atol=tolerance, rtol=0)
        torch.testing.assert_close(got, want, atol=tolerance, rtol=0)

    def gradient(rows):
        loss = sum((i - 1.5) * row.sum() for i, row in enumerate(rows))
        grads = torch.autograd.grad(loss, policy.parameters(), materialize_grads=True)
        return torch.cat([grad.flatten() for grad in grads])

    got, want = gradient(scored), gradient(wanted)
    assert want.abs().max() > 0.1
    assert (got - want).abs().max() < tolerance * want.abs().max()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_a_plain_forward_pass(family, caplog):
    # In training mode, so that dropout would show in the families that have it.
    model = tiny_model(family).train()
    with caplog.at_level(logging.WARNING, "workbench"):
        policy = wb.TransformersWrapper(model, tiny_tokenizer(), temperature=0.7, seed=0)
    notices = [r.message for r in caplog.records if r.name == "workbench"]
    assert policy.path == ("padded" if family in PADDED else "tree")
    assert len(notices) == (family in PADDED)
    assert all("padded path" in notice and "\n" not in notice for notice in notices)
    assert model.training
    assert_plain(policy, branching_prompts(), [9, 4, 9, 7, 12])


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
@pytest.mark.parametrize(
    "options",
    [
        dict(path="padded"),
        dict(path="padded", token_budget=1, cache_tokens=1, gradient_checkpointing=True),
        dict(token_budget=7, cache_tokens=100),
        dict(gradient_checkpointing=True),
    ],
    ids=str,
)
def test_options_change_no_result(family, options):
    policy = wb.TransformersWrapper(
        tiny_model(family), tiny_tokenizer(), temperature=1.6, seed=0, **options
    )
    assert_plain(policy, branching_prompts(), [9, 4, 9, 7, 12])


def test_lora_with_dropout_runs_on_the_tree():
    import peft

    config = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5
    )
    model = peft.get_peft_model(tiny_model(), config).train()
    policy = wb.TransformersWrapper(model, tiny_tokenizer(), seed=0)
    assert policy.path == "tree"
    assert_plain(policy, branching_prompts(), [5] * 5)


@pytest.mark.parametrize(
    ("family", "limit"), [("phi3_longrope", 256), ("llama_dynamic_rope", 1024)]
)
def test_rope_that_follows_the_length_is_exact_up_to_its_switch_and_refused_past_it(family, limit):
    policy = wb.TransformersWrapper(tiny_model(family), tiny_tokenizer(), seed=0)
    prompts = branching_prompts(limit - 14 - 4)
    assert_plain(policy, prompts, [4] * 5, tolerance=1e-4)
    with pytest.raises(ValueError, match=f"exact only up to {limit}"):
        policy.sample(prompts, [5] * 5)


@pytest.mark.real_model
def test_smollm2_matches_a_plain_forward_pass():
    policy = wb.TransformersWrapper.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", temperature=0.7, seed=0
    )
    assert policy.path == "tree"
    assert policy.model.dtype == torch.float32
    texts = ["Once upon a time there was", "Once upon a time there was", "Once upon a hill,"]
    prompts = [torch.tensor(policy.tokenizer.encode(text)) for text in texts]
    assert_plain(policy, prompts, [6, 6, 4], tolerance=2e-4)
