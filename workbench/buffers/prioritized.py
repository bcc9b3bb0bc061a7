"""Prioritised replay."""

import math
from typing import Any

import numpy as np

from workbench._native import buffers as native
from workbench.buffers.rows import Rows, name
from workbench.buffers.samplers import Sampler
from workbench.buffers.storage import Commit


class PrioritizedSampler(Sampler):
    """Draws items in proportion to their priorities (Schaul et al., 2015, arXiv:1511.05952).

    ::

        P(i) = (priority[i] + eps) ** alpha / total
        weight[i] = (P(i) / smallest P above 0) ** -beta

    A sample gains the keys ``"index"``, to pass to ``ReplayBuffer.update_priority``, and
    ``"priority_weight"``, to multiply each item's loss by. Weights are at most 1. A new item gets
    the largest priority given so far, or 1 before any. If every P would be 0, all are equal.

    Args:
        alpha: How much priorities matter: 0 is uniform, 1 is proportional. At most 10.
        beta: How much the weights undo the bias: 1 undoes it all. Assign to it to anneal it.
        eps: Added to every priority, so that an item at 0 can still be drawn.
    """

    settings = ("alpha", "beta", "eps")
    variables = ("_largest",)

    def __init__(self, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-8) -> None:
        self._alpha, self._eps = _setting("alpha", alpha), _setting("eps", eps)
        self.beta = beta
        if alpha > 10:  # TorchRL's first argument is the capacity, and such a power overflows
            raise ValueError(f"alpha must be at most 10, not {alpha}. The storage sets capacity.")

    @property
    def alpha(self) -> float:
        """Fixed, as the tree holds priorities already raised to it."""
        return self._alpha

    @property
    def eps(self) -> float:
        """Fixed, like :attr:`alpha`."""
        return self._eps

    @property
    def beta(self) -> float:
        """The exponent of the importance weights."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = _setting("beta", beta)

    def reset(self, capacity: int) -> None:
        super().reset(capacity)
        self._tree = native.SumTree(capacity)
        self._priorities = np.zeros(capacity)
        self._filled = 0
        self._largest = 0.0

    def prepare(self, rows: Rows, written: int) -> Commit:
        for key in rows.columns:
            if key[0] in ("index", "priority_weight"):
                raise ValueError(
                    f"PrioritizedSampler adds {key[0]!r} to its samples, so the items cannot "
                    f"have {name(key)}. Rename it, or drop it with .exclude()."
                )
        end = written + rows.count
        slots = np.arange(max(written, end - self.capacity), end, dtype=np.int64) % self.capacity

        def commit() -> None:
            self._filled = min(end, self.capacity)
            self._set(slots, np.full(len(slots), self._largest or 1.0))

        return commit

    def draw(self, filled: int, size: int | None, rng: np.random.Generator) -> np.ndarray:
        size, total = self._needs(size), self._tree.total
        if total == 0:
            return rng.integers(filled, size=size)
        return self._tree.search(rng.random(size) * total)

    def weights(self, index: np.ndarray) -> np.ndarray:
        """The importance weights of slots that were just drawn."""
        if (smallest := self._tree.smallest) == math.inf:
            return np.ones(len(index), np.float32)
        return ((smallest / self._tree.get(index)) ** self._beta).astype(np.float32)

    def priorities(self) -> np.ndarray:
        """The priority of each filled slot, as it was given."""
        return self._priorities[: self._filled].copy()

    def update(self, index: np.ndarray, priority: np.ndarray) -> None:
        """Sets the priorities of filled slots: all of them or, if one is bad, none."""
        self._largest = max(self._largest, self._set(index, priority))

    def state(self) -> dict[str, Any]:
        return super().state() | {"priorities": self.priorities()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._set(np.arange(self._filled, dtype=np.int64), state["priorities"])

    def _set(self, index: np.ndarray, priority: np.ndarray) -> float:
        largest = self._tree.update(index, priority, self._filled, self._eps, self._alpha)
        self._priorities[index] = priority
        return largest


def _setting(what: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{what} must be finite and at least 0, not {value}.")
    return float(value)
