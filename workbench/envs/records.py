"""Copy, stack and merge the TensorDicts that envs pass around, non-tensor leaves included."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorDict,
    is_tensor_collection,
    is_tensorclass,
)
from tensordict.utils import is_non_tensor
from torch import Tensor

Key = str | tuple[str, ...]
# The top level of a TensorDict, as the inner loops hold it. Its values are shared and may be
# constants, so nothing changes them in place, and users are given copies.
Entries = dict[str, Any]
FLAGS = ("done", "terminated", "truncated")
REWARDS = ("reward", "rewards")
_LEAVES = (Tensor, NonTensorData, NonTensorStack)


def path(key: Key) -> tuple[str, ...]:
    """The key as a tuple."""
    return (key,) if isinstance(key, str) else key


def as_keys(keys: Key | Sequence[Key]) -> tuple[Key, ...]:
    """A list of keys, in one spelling. A lone string or a tuple of strings is a single key."""
    if isinstance(keys, str) or (
        isinstance(keys, tuple) and keys and all(isinstance(part, str) for part in keys)
    ):
        keys = [keys]
    for key in keys:
        if not isinstance(key, str | tuple) or not key or not all(isinstance(p, str) for p in key):
            raise TypeError(f"A key is a string or a tuple of strings, not {key!r}.")
    return tuple(key[0] if isinstance(key, tuple) and len(key) == 1 else key for key in keys)


def overlap(a: Key, b: Key) -> bool:
    """Whether two keys are equal, or one lies inside the other."""
    return all(x == y for x, y in zip(path(a), path(b), strict=False))


def is_group(value: Any) -> bool:
    """Whether an entry holds further entries."""
    kind = type(value)
    return kind is TensorDict or (
        kind not in _LEAVES and is_tensor_collection(value) and not is_non_tensor(value)
    )


def wrap(entries: Entries, size: torch.Size, like: Any = None) -> TensorDict:
    """A TensorDict of entries that are known to fit, or a tensorclass if `like` is one."""
    td = TensorDict._new_unsafe(entries, size, nested=False)
    if like is None or type(like) is TensorDict or not is_tensorclass(like):
        return td
    return type(like).from_tensordict(td)


def own(entries: Any) -> Entries:
    """The entries with tensors of their own. Non-tensor values, which may be large, are shared."""
    return {
        key: v.clone() if isinstance(v, Tensor) else cloned(v) if is_group(v) else v
        for key, v in entries.items()
    }


def cloned(td: TensorDict) -> TensorDict:
    """`own`, for a TensorDict."""
    return wrap(own(td), td.batch_size, td)


def snapshot(entries: Any) -> Entries:
    """`own`, with copies of lists, dicts, sets and arrays too, for what users' code may hold."""
    return {key: _snapshot(value) for key, value in entries.items()}


def _snapshot(entry: Any) -> Any:
    if isinstance(entry, Tensor):
        return entry.clone()
    if type(entry) is NonTensorStack:
        cells = [_snapshot(cell) for cell in entry.tensordicts]
        same = all(new is old for new, old in zip(cells, entry.tensordicts, strict=True))
        return entry if same else NonTensorStack(*cells, stack_dim=entry.stack_dim)
    if is_group(entry):
        return wrap(snapshot(entry), entry.batch_size, entry)
    data = entry.data
    copy = copied(data)
    return entry if copy is data else NonTensorData(data=copy, batch_size=entry.batch_size)


def copied(value: Any) -> Any:
    """A copy of nested lists, tuples, dicts, sets and arrays. Other objects are shared."""
    kind = type(value)
    if kind in (list, tuple, set):
        return kind(map(copied, value))
    if kind is dict:
        return {key: copied(item) for key, item in value.items()}
    return value.copy() if kind is np.ndarray else value


@lru_cache(maxsize=4096, typed=True)
def _constant(value: float, size: torch.Size) -> Tensor:
    dtype = torch.float32 if isinstance(value, float) else None
    with torch.inference_mode(False):
        return torch.full((*size, 1), value, dtype=dtype, device="cpu")


def constant(value: float, size: torch.Size) -> Tensor:
    """A shared `[*size, 1]` of a bool, int or float. It spares making a tensor at each step."""
    tensor = _constant(value, size)
    if tensor._version:  # Someone has written into it.
        _constant.cache_clear()
        return _constant(value, size)
    return tensor


def device_of(entries: Any) -> torch.device:
    """Where the first tensor is, or the CPU."""
    return next((v.device for v in entries.values() if isinstance(v, Tensor)), torch.device("cpu"))


def any_true(flags: Tensor) -> bool:
    """`flags.any()`, which costs eight times as much on a single element."""
    return bool(flags.item() if flags.numel() == 1 else flags.any())


def objects(values: Sequence[Any], dims: int = 1) -> NonTensorStack:
    """A non-tensor leaf from lists nested `dims` deep. The values may be lists themselves."""
    if dims == 1:
        return NonTensorStack(*(NonTensorData(data=value, batch_size=()) for value in values))
    return NonTensorStack(*(objects(value, dims - 1) for value in values))


def _blank(like: Any) -> Any:
    if isinstance(like, Tensor):
        return torch.full_like(like, torch.nan if like.is_floating_point() else 0)
    if is_group(like):
        return TensorDict({}, like.batch_size)
    return NonTensorData(data=None, batch_size=like.batch_size)


def over_cleared(new: Entries, old: Any) -> Entries:
    """`new`, with zeros or None for each entry that only `old` has, at any depth."""
    out = dict(new)
    for key, value in old.items():
        if is_group(value):
            inner = over_cleared(dict(new[key].items()) if key in new else {}, value)
            out[key] = wrap(inner, value.batch_size, value)
        elif key not in new:
            out[key] = torch.zeros_like(value) if isinstance(value, Tensor) else _blank(value)
    return out


def stack(tds: Sequence[TensorDict], dim: int) -> TensorDict:
    """Stack along `dim`. Where a key is absent it is filled with NaN, 0 or None, by its type."""
    size = list(tds[0].batch_size)
    size.insert(dim, len(tds))
    return wrap(stack_entries([dict(td.items()) for td in tds], dim), torch.Size(size), tds[-1])


def stack_entries(rows: Sequence[Entries], dim: int) -> Entries:
    """`stack`, for entries."""
    seen: Entries = {}
    for row in rows:
        seen.update(row)
    out = {}
    for key, like in seen.items():
        try:
            column = [row[key] for row in rows]
        except KeyError:
            blank = _blank(like)
            column = [row.get(key, blank) for row in rows]
        if is_group(like):
            out[key] = stack(column, dim)
        elif not isinstance(like, Tensor):
            out[key] = NonTensorStack(*column, stack_dim=dim)
        else:
            try:
                out[key] = torch.stack(column, dim)
            except (RuntimeError, TypeError) as error:
                raise ValueError(
                    f"The values of {key!r} cannot be stacked: {error}. Give them one shape, or "
                    "store them as tensordict.NonTensorData."
                ) from error
    return out


def gather(tds: Sequence[TensorDict], index: Tensor, *, consume: bool = True) -> TensorDict:
    """`torch.cat(tds)[index]` for one-dimensional `tds`, filling absent keys as `stack` does.

    With `consume`, the result takes over the cells of non-tensor leaves, so drop `tds` after it.
    """
    rows = [dict(td.items()) for td in tds]
    out = {}
    for key, like in {key: v for row in rows for key, v in row.items()}.items():
        pairs = [(row.get(key), len(td)) for row, td in zip(rows, tds, strict=True)]
        if is_group(like):
            out[key] = gather(
                [TensorDict({}, [n]) if v is None else v for v, n in pairs], index, consume=consume
            )
        elif isinstance(like, Tensor):
            parts = [
                _blank(like.new_empty(n, *like.shape[1:])) if v is None else v for v, n in pairs
            ]
            out[key] = torch.cat(parts)[index]
        else:
            cells = [cell for v, n in pairs for cell in _cells(v, n)]
            taken = set() if consume else set(range(len(cells)))
            out[key] = _pick(cells, index.tolist(), taken)
    return wrap(out, index.shape, tds[-1])


def concatenate(tds: Sequence[TensorDict]) -> TensorDict:
    """`gather` of every row, in order."""
    return gather(tds, torch.arange(sum(map(len, tds))))


def _cells(leaf: Any, n: int) -> list[Any]:
    if not isinstance(leaf, NonTensorStack):
        leaf = objects([None] * n if leaf is None else leaf.tolist())
    return leaf.tensordicts


def _pick(cells: list[Any], index: Any, taken: set[int]) -> Any:
    if not isinstance(index, int):
        return NonTensorStack(*(_pick(cells, i, taken) for i in index))
    if index in taken:  # Assignment changes a cell in place, so none may be in two places.
        return NonTensorData(data=cells[index].data, batch_size=())
    taken.add(index)
    return cells[index]


def _choose(rows: Any, new: Any, old: Any) -> Any:
    if isinstance(rows, bool):
        return new if rows else old
    return [_choose(*three) for three in zip(rows, new, old, strict=True)]


def where(rows: Tensor, new: Entries, *olds: Mapping[str, Any]) -> Entries:
    """The entries of `new` in the chosen rows, and elsewhere of the first old that has them."""
    out = {}
    for key, value in new.items():
        found = [old[key] for old in olds if key in old]
        if not found:
            raise ValueError(
                f"A partial reset keeps {key!r} in the other rows, but it has no earlier value. "
                'Reset every row first, by calling reset() without "_reset".'
            )
        if is_group(value):
            inner = where(rows, *(dict(group.items()) for group in (value, *found)))
            out[key] = wrap(inner, value.batch_size, value)
        elif isinstance(value, Tensor):
            mask = rows.reshape(*rows.shape, *[1] * (value.ndim - rows.ndim))
            out[key] = torch.where(mask.to(value.device), value, found[0])
        else:
            out[key] = objects(_choose(rows.tolist(), value.tolist(), found[0].tolist()), rows.ndim)
    return out
