"""Advantages from a group of samples for one prompt, where the group stands in for a critic.

An estimator maps rewards ``[groups, size]`` to advantages of the same shape. NaN means "not
scored": such a sample takes no part in its group's baseline, and its advantage is 0.
"""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

__all__ = ["leave_one_out", "mean_only", "z_score"]

Advantage = Callable[[Tensor], Tensor]

RENUMBER = (
    "Every env counts its groups from 0: before you join two envs' episodes, set "
    "second['group'] += first['group'].max() + 1."
)


def mean_only(rewards: Tensor) -> Tensor:
    """``r - mean(r)``, as in Dr. GRPO (Liu et al., 2025)."""
    # Measuring from the group's best makes equal rewards cancel exactly; a rounded mean does not.
    below_best = rewards - rewards.nan_to_num(-torch.inf).amax(-1, keepdim=True)
    return (below_best - below_best.nanmean(-1, keepdim=True)).nan_to_num(0.0)


def z_score(rewards: Tensor, eps: float = 1e-6) -> Tensor:
    """``(r - mean(r)) / (std(r) + eps)`` with the sample deviation (Shao et al., 2024)."""
    centred = mean_only(rewards)
    variance = centred.square().sum(-1, keepdim=True) / _others(rewards)
    return centred / (variance.sqrt() + eps)


def leave_one_out(rewards: Tensor) -> Tensor:
    """``r - mean(the others)``, as in RLOO (Ahmadian et al., 2024)."""
    return mean_only(rewards) * (1 + 1 / _others(rewards))


def _others(rewards: Tensor) -> Tensor:
    return ((~rewards.isnan()).sum(-1, keepdim=True) - 1).clamp(min=1).to(rewards.dtype)


def group_advantages(
    rewards: Tensor | Sequence[Sequence[float | None]],
    estimator: Advantage = z_score,
    *,
    group: Tensor | None = None,
) -> Tensor:
    """How much better each sample did than the others for the same prompt.

    Args:
        rewards: ``[groups, size]``. NaN or ``None`` is "not scored", which is not the same as 0.
        estimator: ``z_score``, ``mean_only``, ``leave_one_out`` or a function of your own.
        group: For flat rewards ``[samples]``, each sample's group, in any order and of any size.
            The estimator sees the smaller groups filled up with NaN.

    Returns:
        Advantages in the shape of ``rewards``. They are exactly 0 for a sample that was not
        scored, and for a group of one or with no spread.
    """
    if not isinstance(rewards, Tensor):
        rewards = torch.tensor([[torch.nan if r is None else r for r in row] for row in rewards])
    if not rewards.is_floating_point():
        rewards = rewards.float()
    if rewards.isinf().any():
        at = rewards.isinf().nonzero()[0].tolist()
        raise ValueError(f"The reward at {at} is infinite. Use a finite value, or NaN to skip it.")
    if group is None and rewards.ndim != 2:
        raise ValueError(
            f"Rewards must be [groups, size], not {list(rewards.shape)}. "
            "Reshape them, or pass each sample's group as group=."
        )
    if group is not None and (rewards.ndim != 1 or group.shape != rewards.shape):
        raise ValueError(
            f"With group=, rewards and group must both be [samples], not "
            f"{list(rewards.shape)} and {list(group.shape)}."
        )
    if rewards.numel() == 0:
        return rewards.clone()
    precise = rewards.to(torch.promote_types(rewards.dtype, torch.float32))
    if group is None:
        return estimator(precise).to(rewards.dtype)
    check_joined(group)
    _, row, sizes = group.unique(return_inverse=True, return_counts=True)
    # A sample's place in its group is its rank by group, less the sizes of the groups before.
    place = row.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[row]
    table = precise.new_full((len(sizes), int(sizes.max())), torch.nan)
    table[row, place] = precise
    return estimator(table)[row, place].to(rewards.dtype)


def check_joined(group: Tensor) -> None:
    """Warn if whole groups follow each other and an id comes back, as when two envs' ids collide.

    Shuffled samples are not taken for that, since some of them stand alone.
    """
    ids, lengths = group.unique_consecutive(return_counts=True)
    if len(ids.unique()) < len(ids) and lengths.min() > 1:
        warnings.warn(
            "Separate runs of samples have the same group id, so their rewards are compared with "
            f"each other. {RENUMBER} If they do belong together, sort them by group.",
            stacklevel=3,
        )
