"""The storage for language-model episodes, whose leaves differ in length from row to row."""

import numpy as np
import torch
from torch import Tensor

from workbench._native import buffers as native
from workbench.buffers.rows import Column, Key, Rows, as_array
from workbench.buffers.storage import Commit, Leaf
from workbench.buffers.tensor_storage import LazyTensorStorage


class RaggedTokenStorage(LazyTensorStorage):
    """Keeps episodes with no padding, and returns them as the losses take them.

    A ragged leaf is a ``NonTensorStack`` of 1-D tensors: tokens, masks, log-probs. Their values
    lie end to end in one arena that grows as needed. Plain tensors, strings and other objects are
    kept as :class:`LazyTensorStorage` keeps them.

    Args:
        capacity: The most episodes to keep, whatever their lengths.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)

    def reset(self) -> None:
        super().reset()
        self._arena = native.Arena(0)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._arena.nbytes

    def read(self, index: np.ndarray) -> Rows:
        rows, ragged = super().read(index), _ragged(self.leaves)
        for field, (key, dtype) in enumerate(ragged.items()):
            cells = index * len(ragged) + field
            lengths = (self._arena.sizes(cells) // dtype.itemsize).tolist()
            flat = torch.empty(sum(lengths), dtype=dtype)
            self._arena.read(cells, as_array(flat))
            rows.columns[key] = list(flat.split(lengths))
        return rows

    def _prepare(self, rows: Rows, start: int, leaves: dict[Key, Leaf]) -> Commit:
        if rows.shape and ("tokens", "full") in leaves:
            raise ValueError(
                f"Each item has batch size {list(rows.shape)}, but RaggedTokenStorage keeps one "
                "episode an item. Use buffer.extend(wb.episodes(rollout))."
            )
        write_rest, ragged = super()._prepare(rows, start, leaves), _ragged(leaves)
        arena = self._arena if self.leaves else native.Arena(self.capacity * len(ragged))
        slots = np.arange(start, start + rows.count) % self.capacity
        cells = slots * len(ragged) + np.arange(len(ragged))[:, None]
        records = [as_array(tensor) for key in ragged for tensor in rows.columns[key]]

        def commit() -> None:
            arena.write(cells, records)  # first, as it alone can run out of memory
            self._arena = arena
            write_rest()

        return commit

    def _describe(self, column: Column) -> set[Leaf]:
        if type(column) is list and all(isinstance(v, Tensor) and v.ndim == 1 for v in column):
            return {Leaf(dtype, (-1,)) for dtype in {tensor.dtype for tensor in column}}
        return super()._describe(column)


def _ragged(leaves: dict[Key, Leaf]) -> dict[Key, torch.dtype]:
    return {key: dtype for key, (dtype, shape) in leaves.items() if dtype and shape == (-1,)}
