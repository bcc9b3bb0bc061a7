"""Python values as JSON beside raw bytes. Reading runs no code from the file."""

import dataclasses
import datetime
import decimal
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.buffers.rows import Pieces, as_array
from workbench.chat.history import History, Message

# Values that data files give, which their own text restores.
_AS_TEXT: dict[str, tuple[type, Any]] = {
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, decimal.Decimal),
}
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "pieces": Pieces}


def encode(value: Any, raw: bytearray) -> Any:
    """``value`` as JSON data, in which each object is ``{kind: content}``. Appends to ``raw``."""
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        data = as_array(value).ravel().view(np.uint8).data
        return {"tensor": [dtype, list(value.shape), *_append(data, raw)]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUSmM":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        array = np.asarray(value)  # an empty string's own dtype has size 0, and cannot be read
        return {kind: [array.dtype.str, list(array.shape), *_append(array.tobytes(), raw)]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": _append(value, raw)}
    if isinstance(value, History):
        written = [message.written for message in value]
        return {"history": encode([value.to_messages(), list(value.tools), written], raw)}
    if isinstance(value, Mapping):
        return {"dict": [[encode(k, raw), encode(v, raw)] for k, v in value.items()]}
    for kind, container in _SEQUENCES.items():
        if isinstance(value, container):
            return {kind: [encode(item, raw) for item in value]}  # type: ignore[attr-defined]
    if isinstance(value, list):
        return [encode(item, raw) for item in value]
    for kind, (cls, _) in _AS_TEXT.items():
        if isinstance(value, cls):
            return {kind: str(value)}
    raise TypeError(f"a {type(value).__name__} cannot be saved without pickle")


def decode(data: Any, raw: bytes) -> Any:
    """The inverse of :func:`encode`."""
    if isinstance(data, list):
        return [decode(item, raw) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "tensor":
        name, shape, start, end = content
        dtype = getattr(torch, name)
        if start == end:
            return torch.empty(0, dtype=dtype).view(shape)
        return torch.frombuffer(bytearray(memoryview(raw)[start:end]), dtype=dtype).view(shape)
    if kind in ("array", "scalar"):
        dtype, shape, start, end = content
        array = np.frombuffer(raw[start:end], dtype).reshape(shape).copy()
        return array if kind == "array" else array[()]
    if kind == "bytes":
        return raw[content[0] : content[1]]
    if kind == "history":
        messages, tools, written = decode(content, raw)
        pairs = zip(map(Message.from_dict, messages), written, strict=True)
        return History([dataclasses.replace(m, written=text) for m, text in pairs], tools)
    if kind == "dict":
        return dict(decode(content, raw))
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(content, raw))
    return _AS_TEXT[kind][1](content)


def _append(data: bytes | memoryview, raw: bytearray) -> list[int]:
    raw += data
    return [len(raw) - len(data), len(raw)]
