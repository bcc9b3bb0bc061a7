"""The replay buffer: a storage, a sampler, a generator and a lock."""

import copy
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection
from torch import Tensor

from workbench._base.arguments import as_count
from workbench.buffers import saving
from workbench.buffers.arguments import as_index, check_range, paired
from workbench.buffers.prioritized import PrioritizedSampler
from workbench.buffers.rows import Rows
from workbench.buffers.samplers import RandomSampler, Sampler
from workbench.buffers.storage import Storage

BatchTransform = Callable[[TensorDict], TensorDict]


class ReplayBuffer:
    """Keeps the most recent TensorDicts, and samples batches of them.

    Any number of threads may use one buffer. A call that is refused leaves it as it was.

    Args:
        storage: Where the items are kept, such as ``LazyTensorStorage(10_000)``.
        sampler: Which items make a batch. The default is ``RandomSampler()``.
        batch_size: The size of a batch, for iteration and for ``sample()`` with no argument.
        transform: A function from batch to batch, applied to everything that is read.
        seed: For the buffer's own generator. The default is drawn once from torch's.

    Example:
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(1000), batch_size=32, seed=0)
        >>> _ = buffer.extend(TensorDict({"observation": torch.randn(100, 4)}, [100]))
        >>> buffer.sample()["observation"].shape
        torch.Size([32, 4])
    """

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler | None = None,
        batch_size: int | None = None,
        *,
        transform: BatchTransform | None = None,
        seed: int | None = None,
    ) -> None:
        sampler = RandomSampler() if sampler is None else sampler
        if not isinstance(storage, Storage):
            raise TypeError(f"storage must be like LazyTensorStorage(1000), not {storage!r}.")
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be like RandomSampler(), not {sampler!r}.")
        if storage.in_use or sampler.capacity:
            taken = storage if storage.in_use else sampler
            raise ValueError(f"{taken!r} belongs to another buffer. Make a new one for this one.")
        self.storage, self.sampler = storage, sampler
        self.batch_size = None if batch_size is None else as_count(batch_size, "batch_size")
        self.transforms: list[BatchTransform] = []
        if transform is not None:
            self.append_transform(transform)
        seed = int(torch.randint(2**62, ())) if seed is None else as_count(seed, "seed", least=0)
        self._rng = np.random.Generator(np.random.PCG64(seed))
        self._lock = threading.Lock()
        self._era = 0  # counts clears and loads, which end any pass in progress
        sampler.reset(storage.capacity)
        storage.in_use = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("storage", "sampler") and name in vars(self):  # they note each write together
            raise AttributeError(
                f"A buffer's {name} cannot be replaced. Make a new buffer, and fill it with "
                "new.extend(old[:]), or with old.save(folder) and new.load(folder)."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> None:
        raise TypeError(
            "A buffer cannot be pickled or copied. Use save() and load(), or send buffer[:]."
        )

    def __len__(self) -> int:
        return len(self.storage)

    def __repr__(self) -> str:
        return f"ReplayBuffer({self.storage!r}, {self.sampler!r}, {len(self)} items)"

    def _repr_html_(self) -> str:
        from workbench.views.buffer import buffer_html

        with self._lock:
            return buffer_html(self)

    @property
    def capacity(self) -> int:
        """The most items that the buffer holds."""
        return self.storage.capacity

    @property
    def cursor(self) -> int:
        """The slot that the next item goes to. In a full buffer it holds the oldest."""
        return self.storage.written % self.capacity

    @property
    def nbytes(self) -> int:
        """The bytes of memory, or of disk, set aside for tensors."""
        with self._lock:
            return self.storage.nbytes

    @property
    def priorities(self) -> Tensor:
        """A copy of each filled slot's priority. It needs a :class:`PrioritizedSampler`."""
        with self._lock:
            return torch.from_numpy(self._prioritized().priorities())

    def append_transform(self, transform: BatchTransform) -> Self:
        """Adds a function that is applied, after the others, to everything that is read."""
        if not callable(transform):
            raise TypeError(f"A transform must be a function of a TensorDict, not {transform!r}.")
        self.transforms.append(transform)
        return self

    def add(self, item: TensorDict) -> int:
        """Stores one item, and returns its slot."""
        return int(self._write(Rows.from_items([item]))[0])

    def extend(self, items: TensorDict | Sequence[TensorDict]) -> Tensor:
        """Stores a batch, split along its first dimension, or a list of items.

        To store each step of a batched rollout, pass ``rollout.reshape(-1)``.

        Returns:
            The slot of each item. Of more items than the capacity, the last ones are kept.
        """
        if isinstance(items, LazyStackedTensorDict):
            items = items.unbind(0)
        if is_tensor_collection(items):
            rows = Rows.from_batch(items)
        else:
            rows = Rows.from_items(items if isinstance(items, list | tuple) else [items])
        return torch.from_numpy(self._write(rows))

    def sample(self, batch_size: int | None = None, *, return_info: bool = False) -> Any:
        """Draws a batch, as a new TensorDict.

        Args:
            batch_size: Overrides the buffer's.
            return_info: Return ``(batch, info)``, where ``info["index"]`` holds the slots.
        """
        size = self._size(batch_size)
        with self._lock:
            index = self.sampler.draw(self._filled(), size, self._rng)
            rows = self._read_drawn(index)
        batch = self._finish(rows)
        return (batch, {"index": torch.tensor(index)}) if return_info else batch

    def __iter__(self) -> Iterator[TensorDict]:
        """Yields batches: one pass if the sampler makes passes, and otherwise without end."""
        with self._lock:
            era = self._era
            batches = self.sampler.one_pass(self._filled(), self._size(None), self._rng)
        while batches is None:
            yield self.sample()
        while True:
            with self._lock:
                if era != self._era:
                    raise RuntimeError("The buffer was cleared or loaded in mid-pass. Start anew.")
                if (index := next(batches, None)) is None:
                    return
                rows = self._read_drawn(index)
            yield self._finish(rows)

    def __getitem__(self, index: int | slice | list[int] | Tensor) -> TensorDict:
        """A copy of what is in the given slots, with the transforms applied."""
        if isinstance(index, tuple):
            raise TypeError(f"A buffer has one dimension, so {index} is no index. Pass a list.")
        with self._lock:
            if isinstance(index, slice):
                slots = np.arange(*index.indices(self._filled()), dtype=np.int64)
            else:
                slots = as_index(index)
                check_range(slots, len(self))
                self._filled()
            # An empty selection takes its keys and shapes from the first item.
            rows = self.storage.read(slots.reshape(-1) if slots.size else np.zeros(1, np.int64))
        batch = self._finish(rows)
        if slots.ndim == 1:
            return batch if slots.size else batch[torch.zeros(1, dtype=torch.bool)]
        return batch[torch.arange(slots.size).view(slots.shape)] if slots.ndim else batch[0]

    def update_priority(self, index: Tensor | int, priority: Tensor | float) -> None:
        """Sets the priorities of the given slots, usually to each item's absolute TD error."""
        slots, priorities = paired(index, priority)
        with self._lock:
            self._prioritized().update(slots, priorities)

    def clear(self) -> None:
        """Removes every item. The next write may have other keys."""
        with self._lock:
            self._era += 1
            self.storage.reset()
            self.sampler.reset(self.capacity)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the items, cursor, sampler and generator to ``buffer.zip`` in ``folder``.

        An earlier save there is replaced only once the new one is whole. Other threads wait.
        """
        with self._lock:
            saving.save(Path(folder).expanduser(), self.storage, self.sampler, self._rng)

    def load(self, folder: str | os.PathLike[str]) -> Self:
        """Replaces the contents with what :meth:`save` wrote to ``folder``, and returns self.

        The capacity must be the saved one; the kind of storage may differ. A sampler of the saved
        kind takes on the saved settings and state, and any other starts afresh on the items. The
        batch size and the transforms stay as they are.
        """
        with self._lock:
            storage, sampler = copy.copy(self.storage), copy.copy(self.sampler)
            rng = saving.load(Path(folder).expanduser(), storage, sampler)
            # The caller may hold the storage and the sampler, so they are filled in, not replaced.
            vars(self.storage).update(vars(storage))
            vars(self.sampler).update(vars(sampler))
            self._rng = rng
            self._era += 1
        return self

    def _write(self, rows: Rows) -> np.ndarray:
        if not rows.count:
            return np.empty(0, np.int64)
        with self._lock:
            start = self.storage.written
            note = self.sampler.prepare(rows, start)
            store = self.storage.prepare(rows)
            try:
                store()
                note()
            except KeyboardInterrupt:  # finish, or some leaves would be from the old items
                store()
                note()
                raise
        return np.arange(start, start + rows.count, dtype=np.int64) % self.capacity

    def _read_drawn(self, index: np.ndarray) -> Rows:
        rows = self.storage.read(index)
        if isinstance(self.sampler, PrioritizedSampler):
            extras = {"index": index, "priority_weight": self.sampler.weights(index)}
            first = next(iter(rows.columns.values()))
            for key, values in extras.items():
                tensor = torch.from_numpy(values)
                if isinstance(first, Tensor) and not first.is_cpu:
                    tensor = tensor.to(first.device)
                if rows.shape:  # every leaf of a TensorDict has its batch dimensions
                    tensor = tensor.view(-1, *[1] * len(rows.shape)).repeat(1, *rows.shape)
                rows.columns[(key,)] = tensor
        return rows

    def _finish(self, rows: Rows) -> TensorDict:
        batch = rows.to_tensordict()
        for transform in self.transforms:
            if (batch := transform(batch)) is None:
                raise TypeError(f"The transform {transform!r} returned None. Return the batch.")
        return batch

    def _size(self, given: int | None) -> int | None:
        size = self.batch_size if given is None else given
        return None if size is None else as_count(size, "batch_size")

    def _filled(self) -> int:
        if not (filled := len(self.storage)):
            raise IndexError("The buffer is empty. Call add() or extend() before reading from it.")
        return filled

    def _prioritized(self) -> PrioritizedSampler:
        if not isinstance(self.sampler, PrioritizedSampler):
            raise TypeError(
                f"{self.sampler!r} has no priorities. Build the buffer with a PrioritizedSampler."
            )
        return self.sampler
