"""Intervals and estimators for evaluation. The prompt is the unit that is drawn at random."""

import math

import torch
from torch import Tensor

Z = 1.959964  # 95% of a normal distribution lies within this many deviations.


def wilson(mean: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share. It errs wide for a mean of scores between 0 and 1."""
    centre = mean + Z**2 / (2 * count)
    half = Z * math.sqrt(mean * (1 - mean) / count + Z**2 / (4 * count**2))
    low, high = ((centre + side * half) / (1 + Z**2 / count) for side in (-1, 1))
    return max(0.0, min(low, mean)), min(1.0, max(high, mean))


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that ``k`` of the samples hold a right one, unbiased (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def paired_interval(differences: Tensor) -> tuple[float, float]:
    """A 95% interval for a mean of paired differences between -1 and 1.

    Half a pair is added to each of the four outcomes (Agresti and Min, 2005), so that two models
    that agree on a few prompts do not get an interval of no width.
    """
    count = len(differences) + 2
    mean = float(differences.sum()) / count
    variance = (float(differences.square().sum()) + 1) / count - mean**2
    half = Z * math.sqrt(variance / count)
    return max(-1.0, mean - half), min(1.0, mean + half)


def sign_test(differences: Tensor) -> float:
    """The exact two-sided p-value for "each model wins as often" (McNemar's test)."""
    wins, changed = int((differences > 0).sum()), int(torch.count_nonzero(differences))
    tail = sum(math.comb(changed, i) for i in range(min(wins, changed - wins) + 1))
    return min(1.0, 2 * tail / 2**changed)
