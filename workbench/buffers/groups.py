"""Sampling whole groups of episodes."""

from collections.abc import Iterator

import numpy as np

from workbench._base.arguments import as_count
from workbench.buffers.rows import Rows
from workbench.buffers.samplers import Sampler
from workbench.buffers.storage import Commit


class GroupSampler(Sampler):
    """Draws whole groups of episodes that are recent enough.

    A group is the episodes that share a ``"group"`` id. Once one of them has been overwritten,
    the rest are never drawn. A group is as old as its oldest ``"policy_version"``.

    The batch size counts episodes: a batch is as many whole groups as fit, each group's episodes
    side by side, and no group twice. With no batch size it is every group that qualifies.
    Iterating over the buffer makes one shuffled pass over those groups.

    Args:
        max_age: How many versions a group may lag behind :attr:`policy_version`. 0 is on-policy,
            and None sets no limit.

    Attributes:
        policy_version: The version that ages are counted from; set it as the policy is updated.
            While it is None, the newest version in the buffer is used.
    """

    settings = ("max_age",)
    variables = ("policy_version", "_cut")

    def __init__(self, max_age: int | None = None) -> None:
        self.max_age = None if max_age is None else as_count(max_age, "max_age", least=0)
        self.policy_version: int | None = None

    def reset(self, capacity: int) -> None:
        super().reset(capacity)
        self._written = 0
        # One entry for each episode in the storage, oldest first.
        self._groups = np.empty(0, np.int64)
        self._versions = np.empty(0, np.int64)
        self._cut = np.empty(0, np.int64)  # ids of groups that have lost an episode

    def prepare(self, rows: Rows, written: int) -> Commit:
        groups = np.concatenate([self._groups, rows.numbers(("group",), self)])
        if self.max_age is None and ("policy_version",) not in rows.columns:
            new_versions = np.zeros(rows.count, np.int64)
        else:
            new_versions = rows.numbers(("policy_version",), self)
        versions = np.concatenate([self._versions, new_versions])[-self.capacity :]
        lost, kept = groups[: -self.capacity], groups[-self.capacity :]
        if written > self._written:  # a loaded ring that had wrapped: its oldest group is in doubt
            lost = groups[:1]
        cut = np.intersect1d(np.concatenate([self._cut, lost]), kept)

        def commit() -> None:
            self._groups, self._versions, self._cut = kept, versions, cut
            self._written = written + rows.count

        return commit

    def draw(self, filled: int, size: int | None, rng: np.random.Generator) -> np.ndarray:
        for batch in self.one_pass(filled, size, rng):
            return batch
        raise ValueError(
            f"None of the {filled} episodes is in a whole group within max_age={self.max_age} of "
            f"policy version {self._now()} (the newest is from {self._versions.max()}). Add new "
            "groups with ids of their own, or raise max_age or the capacity."
        )

    def one_pass(
        self, filled: int, size: int | None, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        barred = self._cut
        if self.max_age is not None:
            barred = np.append(barred, self._groups[self._versions < self._now() - self.max_age])
        places = np.flatnonzero(~np.isin(self._groups, barred))
        places = places[np.argsort(self._groups[places], kind="stable")]
        edges = np.flatnonzero(np.diff(self._groups[places])) + 1
        # Episodes are named by their number in the order of writing, which no later one shares.
        groups = np.split(places + self._written - filled, edges) if len(places) else []
        if size is not None and (largest := max(map(len, groups), default=0)) > size:
            raise ValueError(
                f"A group has {largest} episodes, more than the batch size of {size}. The batch "
                "size counts episodes; raise it, and check that no two groups share an id."
            )
        return self._batches([groups[i] for i in rng.permutation(len(groups))], size)

    def _batches(self, groups: list[np.ndarray], size: int | None) -> Iterator[np.ndarray]:
        while groups:
            batch: list[int] = []
            while groups and (size is None or len(batch) + len(groups[-1]) <= size):
                group = groups.pop()
                # Writes go on between the batches of a pass, and may have reached this group.
                if group[0] >= self._written - self.capacity:
                    batch += group.tolist()
            if batch:
                yield np.array(batch, np.int64) % self.capacity

    def _now(self) -> int:
        return int(self._versions.max() if self.policy_version is None else self.policy_version)
