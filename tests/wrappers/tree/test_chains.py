"""The GPU's attention path. Without a GPU, a loop with the kernel's meaning stands in for it."""

import pytest
import torch
import torch.nn.functional as F

from tests.tiny import plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer
from tests.wrappers.test_families import assert_plain, branching_prompts
from workbench import TransformersWrapper
from workbench.wrappers.tree import chains


def looped(calls, aligned_to_the_end=True):
    def kernel(query, key, value, query_edges, key_edges, max_q, max_k, *, scale, **options):
        assert options == dict(window_size=(-1, 0), enable_gqa=True)
        assert query_edges.dtype == key_edges.dtype == torch.int32
        assert (max_q, max_k) == (query_edges.diff().max(), key_edges.diff().max())
        calls.append(len(query_edges) - 1)
        parts = [query.split(query_edges.diff().tolist())]
        parts += [x.split(key_edges.diff().tolist()) for x in (key, value)]
        out = []
        for q, k, v in zip(*parts, strict=True):
            mask = torch.ones(len(q), len(k)).tril((len(k) - len(q)) * aligned_to_the_end).bool()
            heads = (x.transpose(0, 1) for x in (q, k, v))
            out.append(F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True))
        return torch.cat(out, 1).transpose(0, 1)

    return kernel


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3"])
@pytest.mark.parametrize("budget", [50, 1024])
def test_chains_give_a_plain_forward_pass(family, budget, monkeypatch):
    policy, calls = tiny_policy(family, token_budget=budget), []
    monkeypatch.setattr(chains, "varlen_attn", looped(calls))
    monkeypatch.setattr(chains, "serves", lambda *_: True)
    assert_plain(policy, branching_prompts(), [9, 4, 9, 7, 12])
    assert max(calls) > 1


def test_a_kernel_that_is_missing_or_means_something_else_is_not_used(monkeypatch):
    def agrees():
        return chains.kernel_agrees.__wrapped__(torch.device("cpu"), torch.bfloat16, 16)

    assert not agrees()
    monkeypatch.setattr(chains, "varlen_attn", looped([]))
    assert agrees()
    monkeypatch.setattr(chains, "varlen_attn", looped([], aligned_to_the_end=False))
    assert not agrees()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_real_kernel_in_bfloat16():
    assert chains.serves(torch.device("cuda", 0), torch.bfloat16, 8)
    policy = TransformersWrapper(tiny_model().cuda(), tiny_tokenizer(), autocast=torch.bfloat16)
    rows = branching_prompts()
    scores = policy.log_probs(rows, [torch.arange(len(row)) > 0 for row in rows])
    for row, got in zip(rows, scores, strict=True):
        torch.testing.assert_close(got.cpu(), plain_log_probs(tiny_model(), row), atol=0.1, rtol=0)
