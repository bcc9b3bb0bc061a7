"""Fake tensors for the simulated device, so that a model of any size can be counted.

An operator on a large floating-point tensor works out only its results' shapes. Their bytes are
charged to the card, but never written, so the host gives them no memory.
"""

import mmap

import torch
from torch import Tensor

LARGE = 2**14
_known = {}  # A model's layers ask for the same shapes, and torch is slow to work them out.


def applies(tensors):
    return any(t.numel() > LARGE and t.is_floating_point() and not t.is_cpu for t in tensors)


def replaced(function, value):
    """``value``, with the function's result in place of each tensor in it."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: replaced(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [replaced(function, item) for item in value]
    return value


def run(op, *args, **kwargs):
    """Takes and returns tensors on the host, as the CPU's kernel would."""
    given = []

    def layout(tensor):
        given.append(tensor)
        return tensor.shape, tensor.stride(), tensor.dtype

    key = op, repr(replaced(layout, (args, kwargs)))
    if key not in _known:
        _known[key] = _on_meta(
            op, args, kwargs | {"device": "meta"} if "device" in kwargs else kwargs
        )
    inputs, results = _known[key]

    def to_host(result):
        same = [tensor for tensor, twin in zip(given, inputs, strict=True) if twin is result]
        out = same[0] if same else torch.empty(0, dtype=result.dtype, device="cpu")
        if not same or out.shape != result.shape:
            room = mmap.mmap(-1, result.untyped_storage().nbytes() or 1, mmap.MAP_PRIVATE)
            storage = torch.frombuffer(room, dtype=torch.uint8).untyped_storage()
            out.set_(storage, 0, result.shape, result.stride())
        # Small results go on through real kernels, where zeros would be divided by.
        return out.fill_(1) if out.is_floating_point() and out.numel() <= LARGE else out

    return replaced(to_host, results)


def _on_meta(op, args, kwargs):
    inputs = []

    def to_meta(t):
        inputs.append(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"))
        return inputs[-1]

    args, kwargs = replaced(to_meta, (args, kwargs))
    return inputs, op(*args, **kwargs)
