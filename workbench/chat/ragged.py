"""Rows of different lengths in a TensorDict: one tensor, string or object a row, and no padding."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Key = str | tuple[str, ...]


def column(values: Iterable[Any], shape: Sequence[int] | None = None) -> NonTensorStack:
    """Make a TensorDict leaf that holds one value a row.

    Args:
        values: The rows, flat.
        shape: The batch shape to arrange them in. One dimension by default.
    """
    rows = [NonTensorData(value) for value in values]
    if shape is not None and len(shape) == 0:
        return rows[0]
    for size in reversed(shape[1:] if shape else ()):
        rows = [NonTensorStack(*rows[i : i + size]) for i in range(0, len(rows), size)]
    return NonTensorStack(*rows)


def values(td: TensorDictBase, key: Key) -> list[Any]:
    """The values under ``key`` as a flat list, one for each element of the batch."""
    leaf = td.get(key, None)
    if leaf is None:
        raise KeyError(f"This TensorDict has no {key!r}. Its keys are {sorted(td.keys())}.")
    if isinstance(leaf, Tensor):
        return list(leaf.reshape(td.batch_size.numel(), *leaf.shape[td.ndim :]))
    rows = [leaf.tolist()]
    for _ in range(td.ndim):
        rows = [item for row in rows for item in row]
    return rows


def has(td: TensorDictBase, key: Key) -> bool:
    """Whether ``key`` is set. An unset field of a ``ChatHistory`` is not."""
    leaf = td.get(key, None)
    return leaf is not None and not (isinstance(leaf, NonTensorData) and leaf.data is None)


class Padded(NamedTuple):
    """Rows brought to one length, and a boolean mask that is False on the padding."""

    values: Tensor
    attention_mask: Tensor


def pad(
    rows: Sequence[Any], *, side: Literal["left", "right"] = "right", value: float = 0
) -> Padded:
    """Turn ragged rows, such as ``td["tokens", "full"]``, into one rectangular tensor.

    The mask comes from the rows' lengths, so it is right even when ``value`` is a real token's id.

    Args:
        rows: 1-D tensors, in a list or in nested lists (``[batch][time]``).
        side: Where the padding goes.
        value: What to pad with.
    """
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}.")
    flat, shape = rows.tolist() if isinstance(rows, NonTensorStack) else list(rows), [len(rows)]
    while flat and isinstance(flat[0], list):
        shape.append(len(flat[0]))
        flat = [item for row in flat for item in row]
    if not flat or not all(isinstance(row, Tensor) and row.ndim == 1 for row in flat):
        raise ValueError("pad takes one or more 1-D tensors, such as td['tokens', 'full'].")
    real = [torch.ones_like(row, dtype=torch.bool) for row in flat]
    padded = pad_sequence(flat, batch_first=True, padding_value=value, padding_side=side)
    mask = pad_sequence(real, batch_first=True, padding_side=side)
    shape.append(padded.shape[1])
    return Padded(padded.reshape(shape), mask.reshape(shape))
