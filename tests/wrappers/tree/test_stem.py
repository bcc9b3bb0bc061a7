"""A long shared start is attended to with no mask, and scores as the model itself does."""

import pytest
import torch

from tests.tiny import WORDS, plain_log_probs, tiny_policy
from workbench.wrappers.tree import attention


def rows_after(length, replies):
    generator = torch.Generator().manual_seed(0)
    prompt, *ends = (torch.randint(2, WORDS, (n,), generator=generator) for n in (length, *replies))
    return [torch.cat([prompt, end]) for end in ends]


@pytest.mark.parametrize("replies", [[5], [5, 70, 3]])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "gemma2_eager"])
def test_scores_and_gradients_are_the_models_own(family, replies, monkeypatch):
    policy, rows = tiny_policy(family, path="tree"), rows_after(40, replies)
    monkeypatch.setattr(attention, "LONG_STEM", 16)
    got = torch.cat(policy.log_probs(rows, [torch.arange(len(row)) > 0 for row in rows]))
    want = torch.cat([plain_log_probs(policy.model, row) for row in rows])
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    slopes = [torch.autograd.grad(x.mean(), policy.parameters()) for x in (got, want)]
    torch.testing.assert_close(*slopes, atol=1e-4, rtol=1e-3)


def test_sampling_goes_on_from_a_stem(monkeypatch):
    policy, (prompt,) = tiny_policy(token_budget=32), rows_after(40, [5])
    monkeypatch.setattr(attention, "LONG_STEM", 16)
    monkeypatch.setattr("workbench.wrappers.kernels.can_decode", lambda model: False)
    (sample,) = policy.sample([prompt], [4])
    want = plain_log_probs(policy.model, torch.cat([prompt, sample.tokens]))[len(prompt) :]
    torch.testing.assert_close(sample.log_probs, want, atol=1e-4, rtol=1e-4)


def test_only_the_branches_have_masks(monkeypatch):
    policy, rows, masked = tiny_policy(), rows_after(200, [5, 9]), []

    def attend(query, key, value, bias, plain=attention._attend, **options):
        masked.append(0 if bias is None else len(bias))
        return plain(query, key, value, bias, **options)

    monkeypatch.setattr(attention, "LONG_STEM", 16)
    monkeypatch.setattr(attention, "_attend", attend)
    policy.log_probs(rows, [torch.arange(len(row)) > 200 for row in rows])
    assert 0 < max(masked) < 9
