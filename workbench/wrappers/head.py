"""From hidden states to the log-probs of given tokens, never holding all the logits.

In each function, target ``i`` is ``tokens[i]`` predicted from ``hidden[rows[i]]``.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from workbench.wrappers.kernels import matmul

# Logits that the plain form holds at once.
_CHUNK = 2**23
# Logits that the fused form may keep for its backward pass, which computes the rest again.
KEPT = 2**26
_LEAST = math.exp(-60)


def from_logits(
    logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float, entropy: bool
) -> Tensor:
    """``[targets, 1]`` log-probs, or ``[targets, 2]`` with each distribution's entropy."""
    scaled = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    log_probs = scaled.log_softmax(-1)
    scores = [log_probs.flatten().index_select(0, rows * logits.shape[-1] + tokens)]
    if entropy:
        floored = log_probs.clamp(min=-60)  # Keeps 0 × -inf out.
        scores.append(-(floored.exp() * floored).sum(-1).index_select(0, rows))
    return torch.stack(scores, -1)


def chunk_rows(vocabulary: int) -> int:
    return max(64, _CHUNK // vocabulary)


def chunked(
    head: Callable[[Tensor], Tensor],
    vocabulary: int,
    hidden: Tensor,
    rows: Tensor,
    tokens: Tensor,
    temperature: float,
    entropy: bool,
) -> Tensor:
    """Any head, a few rows at a time. The backward pass makes each chunk's logits again."""

    def score(part: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        return from_logits(head(part), rows, tokens, temperature, entropy)

    size = chunk_rows(vocabulary)
    order = rows.argsort(stable=True)
    groups = order.split((rows // size).bincount().tolist())
    scores = [
        checkpoint(score, part, rows[group] % size, tokens[group], use_reentrant=False)
        for part, group in zip(hidden.split(size), groups, strict=True)
    ]
    return torch.cat(scores).index_select(0, order.argsort())


def fused(
    weight: Tensor,
    hidden: Tensor,
    rows: Tensor,
    tokens: Tensor,
    temperature: float,
    direct: bool = False,
    keeps: bool = False,
) -> Tensor:
    """A plain linear head, a slice of the vocabulary at a time.

    The logits stay in the CPU's cache, and each slice of the weight's gradient is written once:
    with ``direct``, straight into ``weight.grad``. With ``keeps``, up to ``KEPT`` are kept.
    """
    kept = KEPT // (len(hidden) * _FusedHead.WORDS) if keeps else 0
    return _FusedHead.apply(hidden / temperature, weight, rows, tokens, direct, kept)[:, None]


def gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


class _FusedHead(torch.autograd.Function):
    WORDS = 1024

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        rows: Tensor,
        tokens: Tensor,
        direct: bool,
        kept: int,
    ) -> Tensor:
        ctx.owner = weight if direct else None
        masses: list[Tensor] = []
        tops, sums, picked = [], [], hidden.new_zeros(len(tokens))
        for first in range(0, len(weight), _FusedHead.WORDS):
            logits = matmul(hidden, weight[first : first + _FusedHead.WORDS].T)
            # From the same product as the total, or large logits would round differently in each.
            column = (tokens - first).clamp(0, logits.shape[1] - 1)
            picked = logits[rows, column].where(column + first == tokens, picked)
            tops.append(logits.amax(-1, keepdim=True))
            sums.append(_exp_(logits.sub_(tops[-1])).sum(-1, keepdim=True))
            if len(masses) < kept:
                masses.append(logits)
        top = torch.cat(tops, -1).amax(-1, keepdim=True)
        scales = _exp_(torch.cat(tops, -1) - top)
        total = (torch.cat(sums, -1) * scales).sum(-1)
        ctx.save_for_backward(hidden, weight, rows, tokens, top, total, scales, *masses)
        return picked - top[rows, 0] - total.log()[rows]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # d log p(token) / d logits = one_hot(token) - softmax(logits)
        hidden, weight, rows, tokens, top, total, scales, *masses = ctx.saved_tensors
        pull = torch.zeros_like(total).index_add_(0, rows, -grad).div_(total)[:, None]
        pulled = hidden * pull
        expected = torch.zeros_like(hidden)
        d_weight = None
        if ctx.needs_input_grad[1]:
            d_weight = torch.zeros_like(weight) if ctx.owner is None else gradient(ctx.owner)
        for part, first in enumerate(range(0, len(weight), _FusedHead.WORDS)):
            words = slice(first, first + _FusedHead.WORDS)
            if part < len(masses):
                mass = (masses[part] * scales[:, part, None]).clamp_(min=_LEAST)
            else:
                mass = _exp_(matmul(hidden, weight[words].T).sub_(top))
            matmul(mass, weight[words], onto=expected)
            if d_weight is not None:
                matmul(mass.T, pulled, onto=d_weight[words])
        if d_weight is not None:
            d_weight.index_add_(0, tokens, grad[:, None] * hidden[rows])
        d_hidden = expected.mul_(pull).index_add_(0, rows, grad[:, None] * weight[tokens])
        return d_hidden, d_weight if ctx.owner is None else None, None, None, None, None


def _exp_(x: Tensor) -> Tensor:
    return x.clamp_(min=-60).exp_()  # Subnormal numbers are slow, and add nothing here.
