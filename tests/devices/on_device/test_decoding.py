"""Sampling on an accelerator gives the CPU's replies, in few shapes and with few waits."""

from functools import partial
from itertools import product

import pytest
import torch

import workbench as wb
from tests.tiny import STOP, tiny_model, tiny_policy, tiny_tokenizer
from workbench.wrappers import probe
from workbench.wrappers.tree.model import TreeModel


def on_device(family="llama", **options):
    return wb.TransformersWrapper(tiny_model(family).to("sim"), tiny_tokenizer(), seed=0, **options)


def prompts(count):
    return [torch.arange(2, 9 + row % 5) + row % 3 for row in range(count)]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma2_eager", "bloom"])
def test_the_replies_are_those_of_the_cpu(family):
    """Grouped heads, plain ones, a window, soft caps and the padded path; in two tiles."""
    limits = [1 + row % 6 for row in range(70)]
    found, wanted = (
        p.sample(prompts(70), limits) for p in (on_device(family), tiny_policy(family))
    )
    for ours, theirs in zip(found, wanted, strict=True):
        assert torch.equal(ours.tokens, theirs.tokens)
        torch.testing.assert_close(ours.log_probs, theirs.log_probs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("rows", "cache_tokens"), [(520, 32768), (20, 96)])
def test_turns_in_a_session_are_the_cpus_when_rows_wait_and_the_cache_changes(rows, cache_tokens):
    """The large cache grows, and the small one is emptied. Both admit rows midway."""

    def talk(policy):
        history, scores = prompts(rows), []
        with policy.session():
            for turn in range(3):
                samples = policy.sample(history, [1 + (row + turn) % 3 for row in range(rows)])
                history = [torch.cat([h, s.tokens]) for h, s in zip(history, samples, strict=True)]
                scores += [sample.log_probs for sample in samples]
        return torch.cat(history), torch.cat(scores)

    found, wanted = talk(on_device(cache_tokens=cache_tokens)), talk(tiny_policy())
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_a_token_takes_one_wait_fused_attention_and_shapes_from_a_small_set(card):
    policy = on_device(autocast=torch.bfloat16 if card.mode == "cuda" else None)
    policy.sample(prompts(1), [1])  # The first call also tries the kernel for chains.
    shapes, steps = set(), []

    def note(op, args, kwargs):
        if card.waits:  # The prompts are done.
            shapes.add((op, *(a.shape for a in args if isinstance(a, torch.Tensor))))
            steps.append((card.waits.total(), len(shapes)))

    card.clear()
    card.watchers.append(note)
    samples = policy.sample(prompts(12), list(range(8, 32, 2)))
    tokens = max(len(sample.tokens) for sample in samples)
    assert tokens == 30 or samples[-1].tokens[-1] == STOP
    assert card.waits.total() == tokens > 20
    assert not card.copies_from_freed
    assert len(card.attention) == 2 * tokens and all(call.fused for call in card.attention)
    # Rows end at twelve different steps, and the keys grow at each one.
    sizes = {(call.query[2] // 2, call.key[2]) for call in card.attention[2:]}
    assert sizes <= set(product((8, 16), (64, 128, 256)))
    # No other operator meets a new shape either, but when one of those sizes changes.
    seen = dict(steps)
    assert sum(seen[step] > seen.get(step - 1, 0) for step in seen) <= len(sizes) + 1


def test_training_gets_fused_attention_and_copies_nothing_from_freed_memory(card):
    policy = on_device()
    card.clear()
    rows = prompts(4)
    sum(policy.log_probs(rows, [row > row[2] for row in rows])[0]).backward()
    torch.sim.synchronize()
    assert card.attention and all(call.fused for call in card.attention)
    assert not card.copies_from_freed


def test_the_probe_tells_a_lack_of_memory_or_of_a_kernel_from_an_inexact_model(card, monkeypatch):
    model = tiny_model().to("sim")
    card.capacity, capacity = card.used + 2000, card.capacity
    with pytest.raises(torch.OutOfMemoryError):
        probe.choose_route(model, "auto")
    card.capacity = capacity

    def lacking(*_):
        raise NotImplementedError("Could not run 'aten::index_select' on this backend. See...")

    monkeypatch.setattr(TreeModel, "hidden", lacking)
    route = probe.choose_route(model, "auto")
    assert route.path == "padded" and "lacks a kernel" in route.reason
    assert "aten::index_select" in route.reason


def test_the_probe_allows_for_tf32(request):
    model = tiny_model().to("sim")
    noise = torch.Generator().manual_seed(0)

    def rounded(_, __, out):
        return out * (1 + 5e-4 * torch.randn(out.shape, generator=noise).to("sim"))

    model.model.layers[0].mlp.register_forward_hook(rounded)
    with pytest.raises(ValueError, match="cannot be trained"):
        probe.choose_route(model, "auto")
    products = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "tf32"
    assert probe.choose_route(model, "auto").path == "tree"
