"""What every storage shares, and the one built on plain lists."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench._base.arguments import as_count
from workbench.buffers.rows import Column, Key, Pieces, Rows, check_keys, name

# Carries out a write that has been checked. Running it twice does the same as running it once.
Commit = Callable[[], None]


class Leaf(NamedTuple):
    """What one item holds under a key. No dtype means an object; a size of -1 may vary."""

    dtype: torch.dtype | None
    shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.dtype is None:
            return "object"
        sizes = ", ".join("*" if size < 0 else str(size) for size in self.shape)
        return f"{str(self.dtype).removeprefix('torch.')}[{sizes}]"


class Storage(ABC):
    """A ring of ``capacity`` slots. The first write fixes the keys, shapes and dtypes.

    Attributes:
        written: How many items were ever written. Item number ``n`` goes to slot
            ``n % capacity``, over the oldest.
        leaves: What an item holds under each key.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = as_count(capacity, "capacity")
        self.in_use = False
        self.reset()

    def reset(self) -> None:
        """Forgets the items and their layout, and leaves a shallow copy's untouched."""
        self.written = 0
        self.leaves: dict[Key, Leaf] = {}
        self.shape: tuple[int, ...] = ()

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.capacity})"

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The bytes set aside for tensors. Python objects are not counted."""

    @abstractmethod
    def read(self, index: np.ndarray) -> Rows:
        """Copies of the items in the given filled slots."""

    def prepare(self, rows: Rows) -> Commit:
        """Checks ``rows`` and returns the step that appends them. Changes nothing itself."""
        if not rows.columns:
            raise ValueError("The TensorDict has no keys, so there is nothing to store.")
        if ("turns",) in rows.columns:
            rows = rows.with_turns()
        if self.leaves:
            check_keys(rows.columns, self.leaves, "the items in the buffer")
        leaves = {key: self._leaf(key, column) for key, column in rows.columns.items()}
        shape = self._item_shape(rows.shape) if self.leaves else rows.shape
        end = self.written + rows.count
        if rows.count > self.capacity:
            rows = rows.last(self.capacity)
        write = self._prepare(rows, (end - rows.count) % self.capacity, self.leaves or leaves)

        def commit() -> None:
            write()
            self.leaves, self.shape, self.written = self.leaves or leaves, shape, end

        return commit

    @abstractmethod
    def _prepare(self, rows: Rows, start: int, leaves: dict[Key, Leaf]) -> Commit:
        """Returns the step that writes ``rows`` from slot ``start``, wrapping at the end."""

    def _item_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape != self.shape:
            raise ValueError(
                f"An item has batch size {list(shape)}, but those in the buffer have "
                f"{list(self.shape)}. extend() splits along the first dimension only."
            )
        return shape

    def _describe(self, column: Column) -> set[Leaf]:
        if isinstance(column, Tensor):
            return {Leaf(column.dtype, column.shape[1:])}
        if isinstance(column, Pieces):
            return {Leaf(*kind) for kind in {(piece.dtype, piece.shape) for piece in column}}
        return {Leaf(None)}

    def _leaf(self, key: Key, column: Column) -> Leaf:
        found = self._describe(column)
        expected = self.leaves.get(key) or next(iter(found))
        for leaf in found:
            if leaf != expected:
                fix = "Give it the same dtype and shape in every item."
                if leaf.dtype == expected.dtype:
                    fix += " Varying shapes need ListStorage, or NonTensorData around each."
                raise ValueError(f"{name(key)} is {leaf}, but other items have {expected}. {fix}")
        return expected


class ListStorage(Storage):
    """Keeps a copy of each item apart, so memory grows with use and shapes may vary.

    Keys, dtypes and numbers of dimensions must still agree. Once a key has held two shapes, it
    comes back as a ``NonTensorStack`` of one tensor for each item. Tensors stay on their device.

    Args:
        capacity: The most items to keep.
    """

    def reset(self) -> None:
        super().reset()
        self._items: dict[int, tuple[Any, ...]] = {}
        self._forms: dict[Key, set[tuple[torch.Size, torch.device]]] = {}

    @property
    def nbytes(self) -> int:
        return sum(v.nbytes for item in self._items.values() for v in item if isinstance(v, Tensor))

    def read(self, index: np.ndarray) -> Rows:
        items = [self._items[slot] for slot in index.tolist()]
        columns: dict[Key, Column] = {}
        for key, values in zip(self.leaves, zip(*items, strict=True), strict=True):
            if key not in self._forms:
                columns[key] = own_copies(values)
            elif len(self._forms[key]) == 1:
                columns[key] = torch.stack(values)
            else:
                columns[key] = Pieces(own_copies(values))
        return Rows(len(items), self.shape, columns)

    def _prepare(self, rows: Rows, start: int, leaves: dict[Key, Leaf]) -> Commit:
        forms, columns = dict(self._forms), []
        for key, leaf in leaves.items():
            column = rows.columns[key]
            if isinstance(column, Tensor):
                columns.append(list(column.clone().unbind()))
                forms[key] = forms.get(key, set()) | {(column.shape[1:], column.device)}
            else:
                columns.append(own_copies(column))
                if leaf.dtype is not None:
                    forms[key] = forms.get(key, set()) | {(p.shape, p.device) for p in column}

        def commit() -> None:
            for at, item in enumerate(zip(*columns, strict=True), start):
                self._items[at % self.capacity] = item
            self._forms = forms

        return commit

    def _item_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if shape == self.shape else ()

    def _describe(self, column: Column) -> set[Leaf]:
        return {Leaf(leaf.dtype, (-1,) * len(leaf.shape)) for leaf in super()._describe(column)}


def own_copies(values: Any) -> list[Any]:
    """Copies of the values that are tensors, arrays or lists of them. Other objects are shared."""
    return [v.detach().clone() if isinstance(v, Tensor) else _own_copy(v) for v in values]


def _own_copy(value: Any) -> Any:
    if type(value) is list:
        return own_copies(value)
    return value.copy() if isinstance(value, np.ndarray) else value
