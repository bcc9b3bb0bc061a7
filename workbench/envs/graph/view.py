"""What a transform sees: its declared keys, and nothing else."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.utils import is_non_tensor
from torch import Tensor

from workbench.envs.records import Entries, Key, cloned, is_group, path, wrap

Written = dict[Key, Any]


def lookup(data: Entries, key: Key) -> Any:
    """The stored entry, or None."""
    if isinstance(key, str):
        return data.get(key)
    value = data.get(key[0])
    for part in key[1:]:
        if not is_group(value):
            return None
        # A tensorclass's own `get` would unpack a column of objects into a list.
        value = (value if type(value) is TensorDict else dict(value.items())).get(part)  # type: ignore[union-attr]
    return value


def put(data: Entries, key: Key, value: Any, batch_size: torch.Size) -> None:
    """Store an entry, or remove it if `value` is None."""
    if not isinstance(key, str):
        group = data.get(key[0])
        size = batch_size if group is None else group.batch_size
        inner = {} if group is None else dict(group.items())
        put(inner, key[1] if len(key) == 2 else key[1:], value, size)
        key, value = key[0], wrap(inner, size, group) if inner else None
    if value is None:
        data.pop(key, None)
    else:
        data[key] = value


def merge(data: Entries, written: Written, batch_size: torch.Size) -> None:
    """`put` each of a transform's writes, in order."""
    for key, value in written.items():
        put(data, key, value, batch_size)


class Access:
    """The keys that may be read and written, and the attributes that declare them."""

    def __init__(
        self, reads: Iterable[Key], writes: Iterable[Key], read_by: str, written_by: str | None
    ) -> None:
        self.reads, self.writes = dict.fromkeys(reads), dict.fromkeys(writes)
        self.read_by, self.written_by = read_by, written_by
        self.tops = tuple({path(key)[0]: None for key in (*self.reads, *self.writes)})


def _within(key: Key, declared: Iterable[Key]) -> bool:
    return key in declared or (
        not isinstance(key, str) and any(key[: len(path(d))] == path(d) for d in declared)
    )


def _undeclared(verb: str, key: Key, where: str, declared: Iterable[Key]) -> LookupError:
    nested = any(type(each) is tuple and key in each for each in declared)
    hint = ". A tuple is one nested key: put several keys in a list" if nested else ""
    return LookupError(f"it {verb} {key!r}, which is not in its {where} {[*declared]}{hint}")


class View:
    """A transform's declared entries. Read, set, pop and test them as in a TensorDict.

    Any other key raises an error that names it. Changes reach the env once the transform returns.
    """

    __slots__ = ("_access", "_data", "_seen", "batch_size", "written")

    def __init__(self, data: Entries, batch_size: torch.Size, access: Access) -> None:
        self._data = {key: data[key] for key in access.tops if key in data}
        self._access = access
        self._seen: list[tuple[Key, Tensor, int]] = []
        self.batch_size = batch_size
        self.written: Written = {}

    def entry(self, key: Key) -> Any:
        """The entry as it is stored, or None. It must not be changed in place."""
        if type(key) is tuple and len(key) == 1:
            key = key[0]
        if key not in self._access.reads and not (
            _within(key, self._access.reads) or _within(key, self.written)
        ):
            raise _undeclared("read", key, self._access.read_by, self._access.reads)
        return lookup(self._data, key)

    def __contains__(self, key: Key) -> bool:
        return self.entry(key) is not None

    def __getitem__(self, key: Key) -> Any:
        value = self.entry(key)
        if value is None:
            raise KeyError(f"{key!r} is not there. Is it spelled right, and written earlier?")
        tensor = isinstance(value, Tensor)
        if not tensor and is_non_tensor(value):
            return value.tolist()
        if _within(key, self.written):
            return value
        if _within(key, self._access.writes):  # Its own copy, which it may change in place.
            value = self[key] = value.clone() if tensor else cloned(value)
        elif tensor:
            self._watch(key, value)
        else:
            value = value.copy().lock_()
            for inner, leaf in value.items(True, True):
                self._watch((*path(key), *path(inner)), leaf)
        return value

    def _watch(self, key: Key, value: Any) -> None:
        if isinstance(value, Tensor) and not value.is_inference():
            self._seen.append((key, value, value._version))

    def __setitem__(self, key: Key, value: Any) -> None:
        size = self.batch_size
        if not isinstance(value, Tensor):
            value = TensorDict({}, size).set("value", value).get("value")
        elif size and value.shape[: len(size)] != size:
            raise ValueError(f"it gave {key!r} shape {[*value.shape]}, in a batch of {[*size]}")
        self._write(key, value)

    def __delitem__(self, key: Key) -> None:
        self._write(key, None)

    def _write(self, key: Key, value: Any) -> None:
        if type(key) is tuple and len(key) == 1:
            key = key[0]
        if not _within(key, self._access.writes):
            if self._access.written_by is None:
                raise LookupError(f"it wrote {key!r}, which is part of the step's input")
            raise _undeclared("wrote", key, self._access.written_by, self._access.writes)
        put(self._data, key, value, self.batch_size)
        self.written.pop(key, None)  # The writes are replayed in order.
        self.written[key] = value

    def get(self, key: Key, default: Any = None) -> Any:
        """`view[key]`, or `default` if a declared key is absent."""
        return self[key] if key in self else default  # noqa: SIM401

    def set(self, key: Key, value: Any) -> "View":
        """`view[key] = value`, returning the view."""
        self[key] = value
        return self

    def pop(self, key: Key) -> Any:
        """Remove an entry and return it."""
        value = self[key]
        del self[key]
        return value

    def keys(self) -> list[Key]:
        """The declared inputs that are present."""
        return [key for key in self._access.reads if key in self]

    def to_tensordict(self) -> TensorDict:
        """The declared inputs, as a TensorDict."""
        td = TensorDict({key: self.entry(key) for key in self.keys()}, self.batch_size).copy()
        for key, leaf in td.items(True, True):
            self._watch(key, leaf)
        return td

    def holds(self, key: Key, value: Any) -> bool:
        """Whether `value` is the very input that is under `key`, and is not to be written."""
        return (
            not _within(key, self._access.writes) and lookup(self._data, key) is value is not None
        )

    def check_unchanged(self) -> None:
        """Raise if a tensor that was only to be read was changed in place."""
        for key, value, version in self._seen:
            if value._version != version:
                raise LookupError(f"it changed {key!r} in place, which it may only read")

    def __repr__(self) -> str:
        return f"View({self.keys()}, batch_size={[*self.batch_size]})"
