"""The state of an algorithm or a source, taken apart for saving and put together again.

A state is any nesting of dicts, lists and tuples. Its leaves are plain values, tensors, and live
objects: parameters, ``torch.Generator``, replay buffers, and anything ``Stateful``, such as a
module or an optimiser. Live objects are restored in place.
"""

import copy
import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable
from urllib.parse import quote

import torch
from torch import Tensor, nn

from workbench.buffers.replay_buffer import ReplayBuffer

_PLAIN = str | int | float | None
# How an optimiser computes depends on its device, so these are not taken from a checkpoint.
_KERNELS = ("fused", "foreach", "capturable")


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Any modules, optimisers, replay buffers, tensors and plain values, in a dict."""

    def load_state_dict(self, state: dict[str, Any], /) -> Any:
        """Go on from what ``state_dict`` returned."""


@dataclass
class Parts:
    """A state's tensors and buffers by their paths, and its ``outline`` with ``None`` for them."""

    outline: Any = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, ReplayBuffer] = field(default_factory=dict)
    live: dict[str, Any] = field(default_factory=dict)


def split(state: Any) -> Parts:
    """Take a state apart. No tensor is copied."""
    parts = Parts()

    def take(path: str, leaf: Any) -> Any:
        if isinstance(leaf, ReplayBuffer):
            parts.buffers[path] = leaf
        elif isinstance(leaf, Tensor | torch.Generator):
            parts.tensors[path] = leaf if isinstance(leaf, Tensor) else leaf.get_state()
        elif not isinstance(leaf, _PLAIN) and isinstance(leaf, Stateful):
            parts.live[path] = leaf
            return map_leaves(take, leaf.state_dict(), path)
        else:
            return leaf
        return None

    parts.outline = map_leaves(take, state)
    return parts


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """The same nesting, with ``function(path, leaf)`` for each leaf."""

    def below(key: Any, value: Any) -> Any:
        return map_leaves(function, value, f"{path}/{quote(str(key), '')}".removeprefix("/"))

    if isinstance(tree, dict):
        if len(set(map(str, tree))) < len(tree):
            raise TypeError(f"The state at {path!r} has keys that read alike. Rename one of them.")
        return {key: below(key, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [below(index, value) for index, value in enumerate(tree)]
        return items if isinstance(tree, list) else tuple(items)
    return function(path, tree)


def restore(live: Any, saved: Any) -> Any:
    """Put saved values into the live objects at the same places, and return the whole state."""
    if isinstance(live, dict) and isinstance(saved, dict):
        for key in live.keys() - saved.keys():
            if isinstance(live[key], nn.Module | nn.Parameter | torch.optim.Optimizer):
                raise ValueError(f"The checkpoint has no {key!r}. Resume with the same parts.")
        restored = copy.copy(live)  # It may be a Counter or a defaultdict.
        restored.clear()
        for key, value in saved.items():
            restored[key] = restore(live.get(key), value)
        return restored
    if isinstance(live, list | tuple) and isinstance(saved, list | tuple):
        items = [*map(restore, live, saved), *saved[len(live) :]]
        return getattr(live, "_make", type(saved))(items)  # A named tuple has _make.
    if isinstance(live, nn.Parameter) or (isinstance(live, Tensor) and live.requires_grad):
        if live.shape != saved.shape:
            raise ValueError(f"a weight has the shape {[*live.shape]}, not {[*saved.shape]}")
        live.detach().copy_(saved)
    elif isinstance(live, Tensor) and isinstance(saved, Tensor):
        return saved.to(live.device)
    elif isinstance(live, torch.Generator) and live.get_state().shape == saved.shape:
        live.set_state(saved)
    elif isinstance(live, torch.Generator):
        live.manual_seed(zlib.crc32(saved.numpy().tobytes()))
        logging.getLogger("workbench").warning(
            f"A generator that is now on {live.device} was saved on another kind of device, so it "
            "goes on with other random numbers than it would have there."
        )
    elif isinstance(live, torch.optim.Optimizer):
        state = restore(live.state_dict(), saved)
        for group, own in zip(state["param_groups"], live.param_groups, strict=False):
            group |= {key: own[key] for key in _KERNELS if key in own}
        live.load_state_dict(state)
    elif isinstance(live, ReplayBuffer):
        live.load(saved)
    elif not isinstance(live, _PLAIN) and isinstance(live, Stateful):
        live.load_state_dict(restore(live.state_dict(), saved))
    else:
        return saved
    return live
