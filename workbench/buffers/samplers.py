"""What every sampler shares, and the two that treat all items alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.buffers.rows import Rows
from workbench.buffers.storage import Commit


class Sampler(ABC):
    """Chooses slots. The buffer calls every method under its lock."""

    # The attributes that are the constructor's arguments, and those that change with use.
    settings: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    capacity = 0  # until a buffer takes the sampler

    def reset(self, capacity: int) -> None:
        """Starts afresh for an empty storage, and leaves a shallow copy's state untouched."""
        self.capacity = capacity

    def prepare(self, rows: Rows, written: int) -> Commit:
        """Checks ``rows``, which follow ``written`` items, and returns the step that notes them."""
        return lambda: None

    @abstractmethod
    def draw(self, filled: int, size: int | None, rng: np.random.Generator) -> np.ndarray:
        """The slots of one batch of ``size``, from a storage with ``filled`` items."""

    def one_pass(
        self, filled: int, size: int | None, rng: np.random.Generator
    ) -> Iterator[np.ndarray] | None:
        """The batches of one iteration over the buffer, or None if it has no end."""
        return None

    def state(self) -> dict[str, Any]:
        """What a save must hold for the sampler to carry on exactly."""
        return {name.lstrip("_"): getattr(self, name) for name in self.settings + self.variables}

    def configure(self, state: dict[str, Any]) -> None:
        """Takes on a save's settings, before its items are written again."""
        vars(self).update(vars(type(self)(**{name: state[name] for name in self.settings})))

    def restore(self, state: dict[str, Any]) -> None:
        """Takes on the rest of a save's state, after its items have been written again."""
        for name in self.variables:
            setattr(self, name, state[name.lstrip("_")])

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.settings)
        return f"{type(self).__name__}({settings})"

    def _needs(self, size: int | None) -> int:
        if size is None:
            raise ValueError(
                f"{type(self).__name__} needs a batch size. "
                "Give batch_size= to ReplayBuffer or to sample()."
            )
        return size


class RandomSampler(Sampler):
    """Draws every item with equal chance, with replacement. Iteration never ends."""

    def draw(self, filled: int, size: int | None, rng: np.random.Generator) -> np.ndarray:
        # Several times faster than rng.integers. The product never rounds up to `filled`.
        return (rng.random(self._needs(size)) * filled).astype(np.int64)


class SamplerWithoutReplacement(Sampler):
    """Goes through the filled slots in passes, each slot once in a pass.

    ``sample()`` carries on with the current pass, and starts another when it is used up.
    Iterating over the buffer makes one whole pass of its own, and stops. Slots that are first
    filled during a pass wait for the next.

    Args:
        drop_last: Skip a pass's last batch if it is short.
        shuffle: Take the slots in a new random order each pass, or else in slot order.
    """

    settings = ("drop_last", "shuffle")
    variables = ("_left",)

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle

    def reset(self, capacity: int) -> None:
        super().reset(capacity)
        self._left = np.empty(0, np.int64)

    def draw(self, filled: int, size: int | None, rng: np.random.Generator) -> np.ndarray:
        size = self._needs(size)
        if len(self._left) < (size if self.drop_last else 1):
            self._left = self._order(filled, size, rng)
        batch, self._left = self._left[:size], self._left[size:]
        return batch

    def one_pass(
        self, filled: int, size: int | None, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        size = self._needs(size)
        order = self._order(filled, size, rng)
        end = filled - filled % size if self.drop_last else filled
        return (order[start : start + size] for start in range(0, end, size))

    def _order(self, filled: int, size: int, rng: np.random.Generator) -> np.ndarray:
        if self.drop_last and filled < size:
            raise ValueError(
                f"The buffer holds {filled} items, too few for a batch of {size} with "
                "drop_last=True. Add more, or lower the batch size."
            )
        return rng.permutation(filled) if self.shuffle else np.arange(filled, dtype=np.int64)
