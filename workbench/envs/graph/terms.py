"""Reward terms, and the weighted sum that joins them."""

import copy
import math
from collections.abc import Mapping, Sequence
from numbers import Real

import torch

from workbench.envs.graph.transform import Transform
from workbench.envs.graph.view import View
from workbench.envs.records import FLAGS, Key, as_keys


class RewardTerm(Transform):
    """A transform that scores. Its `step` writes `[*batch, 1]` to each of `term_keys`.

    NaN means "not scored". The env logs each term under `("next", "rewards", name)` and adds
    the weighted terms to `("next", "reward")`.

    Args:
        weights: The weight of each term, by name. A term of weight 0 is only logged.
        shaping: Whether the terms only adjust a score. They count in rows that something else
            scored, and evaluation leaves them out.
    """

    # Whether it waits for the end of an episode, so that nothing may end one after it has run.
    at_episode_end = False

    def __init__(self, weights: Mapping[str, float], *, shaping: bool = False) -> None:
        for name, weight in weights.items():
            if not isinstance(name, str) or not name:
                raise ValueError(f"A reward term's name must be a non-empty string, not {name!r}.")
            if not isinstance(weight, Real) or not math.isfinite(weight):
                raise ValueError(f"The weight of {name!r} must be a finite number, not {weight!r}.")
        self.weights, self.shaping = dict(weights), shaping

    @property
    def term_keys(self) -> list[Key]:
        """Where the terms go. A name that another term has taken gets a number, as in `f_2`."""
        return [("rewards", name) for name in self.weights]

    @property
    def out_keys(self) -> list[Key]:  # type: ignore[override]
        return self.term_keys

    def check_works_on_stored_steps(self) -> None:
        raise TypeError(f"{self} is added to the reward by an env. Append it to an env instead.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.weights)})"


class WeightedSum(Transform):
    """Adds terms to `"reward"`. A row stays NaN unless the env or a scoring term scored it."""

    def __init__(self, terms: Sequence[RewardTerm], earlier: Sequence[RewardTerm]) -> None:
        self.terms = list(terms)
        # Shaping that an earlier sum could not add, because nothing had scored the row yet.
        self.owed = [term for term in earlier if term.shaping]
        keys = [key for term in self.terms + self.owed for key in term.term_keys]
        super().__init__(["reward", *keys], ["reward"])

    def step(self, root: View, td: View) -> None:
        base = td.entry("reward")
        unscored = base.isnan()
        total, scored = base.masked_fill(unscored, 0).cpu().double(), ~unscored.cpu()
        for term in self.terms + self.owed:
            for key, weight in zip(term.term_keys, term.weights.values(), strict=True):
                if weight == 0:
                    continue
                value = td[key].cpu().double().reshape(base.shape)
                given = ~value.isnan() & (unscored.cpu() if term in self.owed else True)
                total = total + torch.where(given, weight * value, 0)
                if not total.to(base.dtype).isfinite().all():
                    row = int((~total.to(base.dtype).isfinite()).flatten().nonzero()[0])
                    raise ValueError(f"{term} makes the reward of row {row} infinite")
                if not term.shaping:
                    scored = scored | given
        td["reward"] = total.masked_fill(~scored, torch.nan).to(base)


def with_unique_names(transforms: Sequence[Transform]) -> list[Transform]:
    """The transforms, with a renamed copy in place of each term whose name is already taken."""
    taken: set[str] = set()
    out = []
    for transform in transforms:
        if isinstance(transform, RewardTerm):
            weights = {}
            for name, weight in transform.weights.items():
                free, count = name, 1
                while free in taken:
                    count += 1
                    free = f"{name}_{count}"
                taken.add(free)
                weights[free] = weight
            if list(weights) != list(transform.weights):
                transform = copy.copy(transform)
                transform.weights = weights
                if "generator" in vars(transform):
                    transform.generator = transform.generator.clone_state()
        out.append(transform)
    return out


def with_sums(transforms: Sequence[Transform]) -> list[Transform]:
    """The transforms, with a sum after the terms: before `"reward"` is next used, or at the end."""
    out: list[Transform] = []
    summed: list[RewardTerm] = []
    pending: list[RewardTerm] = []
    for transform in transforms:
        reads, writes = as_keys(transform.in_keys), as_keys(transform.out_keys)
        waiting = [term for term in summed + pending if term.at_episode_end]
        if waiting and any(flag in writes for flag in FLAGS):
            raise ValueError(
                f"{transform} can end an episode after {waiting[0]} has run, which would leave "
                f"the episode unscored. Append {transform} first."
            )
        if pending and "reward" in reads + writes:
            out.append(WeightedSum(pending, summed))
            summed, pending = summed + pending, []
        out.append(transform)
        if isinstance(transform, RewardTerm):
            pending.append(transform)
    return [*out, WeightedSum(pending, summed)] if pending else out
