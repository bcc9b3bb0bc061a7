"""Estimators of ``KL(policy ‖ reference)`` from tokens that the policy sampled.

With ``d = log reference - log policy``, and named as in Schulman's "Approximating KL divergence"
(2020). They compute in float32 at least.
"""

from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["k1", "k2", "k3"]

Estimator = Callable[[Tensor, Tensor], Tensor]

# exp(10) is the largest such slope that still fits in float16.
_STEEPEST = 10.0


def k1(log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """``-d``: unbiased and noisy, and negative for some tokens."""
    return log_probs.to(torch.promote_types(log_probs.dtype, torch.float32)) - ref_log_probs


def k2(log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """``d² / 2``: slightly biased, with low variance."""
    return k1(log_probs, ref_log_probs).square() / 2


def k3(log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """``exp(d) - 1 - d``: unbiased and never negative.

    Past ``d = 10`` it follows its tangent, so that it stays finite and still pulls.
    """
    d = -k1(log_probs, ref_log_probs)
    bounded = d.clamp(max=_STEEPEST)
    return bounded.expm1() * (1 + d - bounded) - bounded


ESTIMATORS: dict[str, Estimator] = {"k1": k1, "k2": k2, "k3": k3}
