"""The flat form in which items pass between a buffer, its storage and its sampler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict
from tensordict.base import is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from workbench.chat.history import ChatHistory, History
from workbench.chat.rollouts import TURN_KEYS, turn_record

Key = tuple[str, ...]


class Pieces(list[Tensor]):
    """A tensor leaf that has not been stacked: one tensor for each item."""


# A tensor whose first dimension counts the items, Pieces, or a plain list of Python objects.
Column = Tensor | list[Any]


@dataclass(slots=True)
class Rows:
    """``count`` items, as one column for each leaf. ``shape`` is the batch size of one item."""

    count: int
    shape: tuple[int, ...]
    columns: dict[Key, Column]

    @classmethod
    def from_batch(cls, batch: TensorDict) -> "Rows":
        """One item for each index of the first batch dimension."""
        if not batch.batch_size:
            raise ValueError(
                "extend() needs a TensorDict with a batch dimension, but its batch_size is []. "
                "Give it a batch_size, or use add() for a single item."
            )
        count, *shape = batch.batch_size
        return cls(count, tuple(shape), _leaves(batch, (), {}))

    @classmethod
    def from_items(cls, items: Sequence[TensorDict]) -> "Rows":
        """One item for each TensorDict. Nothing is stacked or copied."""
        for item in items:
            if not is_tensor_collection(item):
                raise TypeError(
                    f"A buffer holds TensorDicts, not {type(item).__name__}. "
                    "Wrap the data: TensorDict({'observation': ...}, batch_size=...)."
                )
        if not items:
            return cls(0, (), {})
        leaves = [_leaves(item, (), {}) for item in items]
        for other in leaves[1:]:
            check_keys(other, leaves[0], "the list's first item")
        columns: dict[Key, Column] = {}
        for key in leaves[0]:
            values = [item[key] for item in leaves]
            plain = all(isinstance(value, Tensor) for value in values)
            # `_leaves` cannot tell a tensor from an object that is one; the TensorDict can.
            plain = plain and isinstance(items[0].get(key), Tensor)
            columns[key] = Pieces(values) if plain else values
        shapes = {tuple(item.batch_size) for item in items}
        return cls(len(items), shapes.pop() if len(shapes) == 1 else (), columns)

    def last(self, count: int) -> "Rows":
        """The last ``count`` items."""
        columns = {
            key: Pieces(column[-count:]) if isinstance(column, Pieces) else column[-count:]
            for key, column in self.columns.items()
        }
        return Rows(count, self.shape, columns)

    def with_turns(self) -> "Rows":
        """Episodes that were stored without ``TURN_KEYS`` gain them, to fit beside new episodes.

        An episode of several turns gets empty tensors, as nothing tells its turns apart any more.
        """
        columns, needed = self.columns, (("turns",), ("reward",), ("masks", "full"))
        if not columns.keys() >= set(needed) or any((key,) in columns for key in TURN_KEYS):
            return self
        records = []
        for turns, reward, mask in zip(*(columns[key] for key in needed), strict=True):
            if [v.ndim for v in (turns, reward, mask) if isinstance(v, Tensor)] != [0, 0, 1]:
                return self  # These are other data under the same names.
            ends = [len(mask)] if turns == 1 else []
            records.append(turn_record(mask, reward[None][: len(ends)], ends))
        cells = zip(TURN_KEYS, zip(*records, strict=True), strict=True)
        return Rows(self.count, self.shape, columns | {(key,): list(each) for key, each in cells})

    def numbers(self, key: Key, reader: object) -> np.ndarray:
        """The one whole number (or flag) that each item has under ``key``, as int64."""
        column = self.columns.get(key)
        if isinstance(column, Pieces) and all(piece.numel() == 1 for piece in column):
            column = torch.stack([piece.reshape(()) for piece in column])
        if isinstance(column, Tensor) and column.numel() == self.count:
            if not column.is_floating_point():
                return column.numpy(force=True).reshape(-1).astype(np.int64)
            problem = f"it is {column.dtype}. Convert it with .long() or .bool()"
        elif column is None:
            problem = f"the keys are {names(self.columns)}. Add it, or name another key"
        else:
            problem = "it holds something else. Flatten a batch of rollouts with .reshape(-1)"
        raise ValueError(
            f"{type(reader).__name__} needs one integer or bool for each item under "
            f"{name(key)}, but {problem}."
        )

    def to_tensordict(self) -> TensorDict:
        """The items as a batch. Columns that are lists become ``NonTensorStack``s."""
        size = torch.Size((self.count, *self.shape))
        tree: dict[str, Any] = {}
        chats = set()
        for key, column in self.columns.items():
            node = tree
            for part in key[:-1]:
                node = node.setdefault(part, {})
            if isinstance(column, Tensor):
                node[key[-1]] = column
                continue
            node[key[-1]] = _stack(column, len(size))
            if key[-2:-1] == ("history",) and _holds_histories(column):
                chats.add(key[:-1])
        # The public constructor checks every leaf again, which costs more than gathering it.
        batch = TensorDict._new_unsafe(tree, batch_size=size)
        for key in chats:
            if set((chat := batch.get(key)).keys()) <= {"prompt", "response", "full"}:
                batch.set(key, ChatHistory.from_tensordict(chat))
        return batch


def _leaves(node: TensorDict, path: Key, found: dict[Key, Any]) -> dict[Key, Any]:
    if type(node) is LazyStackedTensorDict:  # it hides the keys that some of its members lack
        members = [_leaves(member, path, {}) for member in node.tensordicts]
        for other in members[1:]:
            check_keys(other, members[0], "the lazy stack's first member")
    for part, value in node.items():
        key = (*path, part)
        if isinstance(value, Tensor):
            if value.is_nested:
                value = list(value.unbind())
            elif value.layout is not torch.strided or value.is_quantized or value.is_meta:
                raise TypeError(f"{name(key)} is sparse, quantised or meta. Store a dense tensor.")
            elif value.requires_grad:
                value = value.detach()
            found[key] = value
        elif is_non_tensor(value):
            found[key] = value.tolist() if value.batch_size else value.data
        elif value is not None:  # an unset field of a tensorclass
            _leaves(value, key, found)
    return found


def _holds_histories(values: Any) -> bool:
    while isinstance(values, list) and values:
        values = values[0]
    return isinstance(values, History)


def _stack(values: list[Any], dims: int) -> NonTensorStack:
    if dims > 1:
        return NonTensorStack(*(_stack(inner, dims - 1) for inner in values))
    return NonTensorStack(*(v if type(v) is str else NonTensorData(data=v) for v in values))


def as_key(key: str | Key) -> Key:
    """A TensorDict key as a tuple."""
    return (key,) if isinstance(key, str) else tuple(key)


def name(key: Key) -> str:
    """A key as a user would type it."""
    return repr(key[0] if len(key) == 1 else key)


def names(keys: Any) -> str:
    return ", ".join(sorted(map(name, keys))) or "none"


def check_keys(given: dict[Key, Any], expected: dict[Key, Any], owner: str) -> None:
    if given.keys() != expected.keys():
        raise ValueError(
            f"The keys differ from those of {owner}. Missing: {names(expected.keys() - given)}. "
            f"Unexpected: {names(given.keys() - expected)}. Every item must have the same keys; "
            "use .select() or .exclude()."
        )


def as_array(tensor: Tensor) -> np.ndarray:
    """A contiguous array of the tensor's bytes, sharing its memory if that is contiguous."""
    tensor = tensor.contiguous()
    try:
        return tensor.numpy(force=True)
    except TypeError:  # numpy has no bfloat16 or float8
        same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
        return tensor.view(same_size).numpy(force=True)
