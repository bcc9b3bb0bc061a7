"""Credit: an advantage for each token, from the rewards of a batch of episodes.

Each function takes a rollout or its episodes. For each episode it returns a tensor as long as the
episode's tokens, with 0 where a token was not sampled. An episode that was not scored gets 0 and
is in no baseline. docs/credit.md says which estimators are biased.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import pairwise

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from workbench.chat.ragged import has, values
from workbench.chat.rollouts import episodes, turn_rewards
from workbench.objectives.advantages import (
    RENUMBER,
    Advantage,
    check_joined,
    group_advantages,
    z_score,
)

__all__ = ["by_episode", "by_tree", "by_turn"]

Credit = Callable[[TensorDict], Sequence[Tensor]]


def by_episode(batch: TensorDict, estimator: Advantage = z_score) -> list[Tensor]:
    """Every token gets its episode's advantage within the group, as in GRPO."""
    batch = episodes(batch)
    check_groups(batch)
    advantages = group_advantages(batch["reward"], estimator, group=batch["group"])
    masks = values(batch, ("masks", "full"))
    return [own.where(mask, 0.0) for own, mask in zip(advantages, masks, strict=True)]


def by_turn(batch: TensorDict, gamma: float = 1.0) -> list[Tensor]:
    """A turn's return to go, ``Σ γ^k r[t + k]``, less the mean of the group's other episodes.

    The baseline is from those that reached the same turn, or else from those that came closest.
    """
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be from 0 to 1, not {gamma}.")
    batch = episodes(batch)
    check_groups(batch)
    check_joined(batch["group"])
    turns, groups = np.array([len(own) for own in turn_rewards(batch)]), batch["group"].numpy()
    reaches = (
        np.where(groups == group, ends[turns.clip(max=len(ends)) - 1] - 1, -1)
        for group, (_, ends) in zip(groups, _turns(batch), strict=True)
    )
    return _against_others(batch, reaches, gamma)


def by_tree(batch: TensorDict) -> list[Tensor]:
    """A token's return to go, less the mean of the other episodes with the same tokens before it.

    Those episodes may be of any group. Where there are none, the baseline is from the episodes
    that share the longest prefix. To keep two envs with the same prompts apart, call it on each.
    """
    batch = episodes(batch)
    if has(batch, "group"):
        check_joined(batch["group"])
    return _against_others(batch, _common_prefixes(values(batch, ("tokens", "full"))), gamma=1.0)


def _against_others(batch: TensorDict, reaches: Iterable[np.ndarray], gamma: float) -> list[Tensor]:
    """Each token's return to go, less a baseline that does not depend on how the token was drawn.

    For each episode, ``reaches`` gives the last of its positions at which each other episode is
    comparable with it, or -1. A token's baseline is from those that reach it, or come closest.
    """
    turns, masks = _turns(batch), values(batch, ("masks", "full"))
    returns = _returns_to_go(batch["reward"], [rewards for rewards, _ in turns], gamma)
    scored, credit = ~np.isnan(returns[:, 0]), []
    for row, (reach, shared) in enumerate(zip(reaches, _shared_draws(batch), strict=True)):
        ends, others = turns[row][1], scored & (reach >= 0) & scored[row]
        others[row] = False
        reach, shared = reach[others], shared[others]
        # The credit can change only at these positions, so it is worked out once for each.
        starts = np.unique([0, *ends[:-1], *np.unique(reach) + 1, *np.unique(shared)])
        # An episode that holds the same draw of a token owes its return to that token too.
        nearness = np.where(shared <= starts[:, None], np.minimum(reach, starts[:, None]), -1)
        pool = nearness == nearness.max(1, keepdims=True, initial=0)
        turn = ends[:-1].searchsorted(starts, "right")
        # A mean of differences is exactly 0 for equal returns; a difference from a mean is not.
        ahead = (returns[row] - returns[others]).T[turn]
        means = (ahead * pool).sum(1) / pool.sum(1).clip(min=1)
        spread = means[starts.searchsorted(np.arange(len(masks[row])), "right") - 1]
        credit.append(torch.from_numpy(spread).float().where(masks[row], 0.0))
    return credit


def _turns(batch: TensorDict) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each episode's turn rewards and turn ends. With no record of its turns, it is one turn."""
    if not has(batch, "turn_ends"):
        return [(np.zeros(1), np.array([len(row)])) for row in values(batch, ("tokens", "full"))]
    records = zip(values(batch, "turn_rewards"), values(batch, "turn_ends"), strict=True)
    return [(rewards.double().numpy(), ends.numpy()) for rewards, ends in records]


def _returns_to_go(totals: Tensor, rewards: list[np.ndarray], gamma: float) -> np.ndarray:
    """``[episodes, most turns]``, in which an episode that has ended repeats its last value."""
    table = np.empty((len(rewards), max(map(len, rewards))))
    for row, (total, own) in enumerate(zip(totals.tolist(), rewards, strict=True)):
        if np.isinf([total, *own]).any():
            raise ValueError(f"Episode {row} has an infinite reward. Use NaN to skip an episode.")
        # What was added to batch["reward"] later, such as a penalty, is paid in the last turn.
        earlier = np.nan_to_num(own[:-1])
        table[row] = total - earlier.sum()
        for turn in reversed(range(len(earlier))):
            table[row, turn] = earlier[turn] + gamma * table[row, turn + 1]
    return table


def _shared_draws(batch: TensorDict) -> Iterable[np.ndarray]:
    """For each episode, up to which position every episode was on the same branch with it."""
    if not has(batch, ("branch", "full")):
        return [np.zeros(len(batch), int)] * len(batch)
    groups, lengths = batch["group"].numpy(), _common_prefixes(values(batch, ("branch", "full")))
    return (own * (groups == group) for own, group in zip(lengths, groups, strict=True))


def _common_prefixes(rows: Sequence[Tensor]) -> Iterator[np.ndarray]:
    """For each row, how many leading values it has in common with every row."""
    lists = [row.tolist() for row in rows]
    order = sorted(range(len(lists)), key=lists.__getitem__)
    # In sorted order, two rows share as much as the least alike neighbours between them.
    pairs = ((rows[a][: len(rows[b])], rows[b][: len(rows[a])]) for a, b in pairwise(order))
    links = np.array([int((a == b).cumprod(0).sum()) for a, b in pairs], int)
    ranks, least = np.argsort(order), np.minimum.accumulate
    for row, rank in zip(lists, ranks, strict=True):
        yield np.r_[least(links[:rank][::-1])[::-1], len(row), least(links[rank:])][ranks]


def checked(credit: Sequence[Tensor], masks: Sequence[Tensor]) -> list[Tensor]:
    """Advantages for each token as plain tensors, once it is certain that they fit the episodes."""
    need = "Give one tensor for each episode, as long as its tokens, as wb.credit.by_tree does."
    if not isinstance(credit, Sized) or len(credit) != len(masks):
        raise ValueError(f"There are {len(masks)} episodes, but advantages {credit!r:.80}. {need}")
    rows = [torch.as_tensor(row).detach().to("cpu", torch.float32) for row in credit]
    for number, (row, mask) in enumerate(zip(rows, masks, strict=True)):
        if row.shape != mask.shape:
            raise ValueError(
                f"Episode {number} has {len(mask)} tokens with its prompt, but advantages of "
                f"shape {list(row.shape)}. {need}"
            )
        if not row[mask].isfinite().all():
            raise ValueError(
                f"An advantage of episode {number} is NaN or infinite. Use 0 for no credit."
            )
    return [row.where(mask, 0.0) for row, mask in zip(rows, masks, strict=True)]


def check_groups(batch: TensorDict) -> None:
    """Warn if one group id covers different prompts, as it does when two envs' ids collide."""
    if not has(batch, "group") or not has(batch, "turn_starts"):
        return
    prompts: dict[int, Tensor] = {}
    columns = (values(batch, key) for key in ("group", ("tokens", "full"), "turn_starts"))
    for group, tokens, starts in zip(*columns, strict=True):
        prompt = tokens[: starts[0]]
        if not torch.equal(prompts.setdefault(int(group), prompt), prompt):
            warnings.warn(
                "Episodes with different prompts have the same group id, so their rewards are "
                f"compared with each other. {RENUMBER} In a game, let the seed decide the first "
                "observation.",
                stacklevel=3,
            )
            return
