"""Policy-gradient surrogates: the loss of each token, to be minimised.

Each takes ``log_probs`` (with gradients) and ``old_log_probs`` as ``[rows, tokens]``,
``advantages`` as ``[rows, 1]`` or ``[rows, tokens]``, and a boolean ``mask`` of the tokens that
count. It returns ``[rows, tokens]``. Set a bound with ``functools.partial``.
"""

from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["cispo", "clip", "reinforce", "sequence_clip"]

Surrogate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# exp(10) is the largest such ratio whose gradient still fits in float16.
_MAX_LOG_RATIO = 10.0


def clip(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    low: float = 0.2,
    high: float = 0.2,
) -> Tensor:
    """``-min(ρA, clip(ρ, 1 - low, 1 + high) A)`` with ``ρ = π / π_old`` (Schulman et al., 2017)."""
    ratio = _log_ratio(log_probs, old_log_probs, mask).exp()
    return _pessimistic(ratio, advantages, low, high) * mask


def sequence_clip(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    low: float = 3e-4,
    high: float = 4e-4,
) -> Tensor:
    """``clip`` with one ratio a row, the geometric mean of its tokens' (Zheng et al., 2025).

    With an advantage for each token it takes that paper's token-level form, in which the ratio
    has the row's value and the token's own gradient.
    """
    own = _log_ratio(log_probs, old_log_probs, mask)
    ratio = (own.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)).exp()
    if advantages.shape[-1] > 1:
        ratio = ratio.detach() * (own - own.detach()).exp()
    return _pessimistic(ratio, advantages, low, high) * mask


def cispo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, cap: float = 5.0
) -> Tensor:
    """``-stop_gradient(min(ρ, cap)) A log π`` (MiniMax, 2025): capped tokens keep a gradient."""
    weight = _log_ratio(log_probs, old_log_probs, mask).exp().clamp(max=cap).detach()
    return weight * reinforce(log_probs, old_log_probs, advantages, mask)


def reinforce(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    """``-A log π`` (Williams, 1992). It is unbiased only for samples of the current policy."""
    return -advantages * log_probs.where(mask, 0.0)


def _log_ratio(log_probs: Tensor, old_log_probs: Tensor, mask: Tensor) -> Tensor:
    if not log_probs.shape == old_log_probs.shape == mask.shape:
        shapes = [list(t.shape) for t in (log_probs, old_log_probs, mask)]
        raise ValueError(f"log_probs, old_log_probs and mask must have one shape, not {shapes}.")
    precise = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
    return (precise - old_log_probs).where(mask, 0.0).clamp(max=_MAX_LOG_RATIO)


def _pessimistic(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)
