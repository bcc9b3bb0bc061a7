"""Attention along a prefix tree, plugged into transformers as an attention implementation.

The model gets some nodes of the tree as one row, each with its depth as its position. A node
attends to its ancestors and itself. The model's own mask rule, such as a sliding window, is
applied to the depths, so each layer type keeps its meaning.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from workbench._base.devices import is_asynchronous, send
from workbench._native import tree as native
from workbench.wrappers.tree import chains, tiles

NAME = "workbench_tree"
# From this length on, a stem is attended to without masks, whose size grows with its square.
LONG_STEM = 2048


class Inexact(NotImplementedError):
    """Says why a way of running a model would not give the model's own results."""


class KVCache:
    """Keys and values by layer, where a node's slot is its number. Branches share their trunk."""

    def __init__(self) -> None:
        self.capacity = 0
        self._stores: dict[object, Tensor] = {}

    def write(self, name: object, start: int, values: Tensor) -> Tensor:
        """Store ``values`` from slot ``start`` on, and return all slots."""
        stop = start + len(values)
        store = self._stores.get(name)
        if store is None or len(store) < stop:
            size = self.capacity if stop <= self.capacity else max(stop, 2 * start)
            grown = values.new_empty(size, *values.shape[1:])
            if store is not None:
                grown[:start] = store[:start]
            store = self._stores[name] = grown
        store[start:stop] = values
        return store

    def read(self, name: object, slots: Tensor) -> Tensor:
        return self._stores[name].index_select(0, slots)


@dataclass
class TreePass:
    """One pass of the nodes ``start`` to ``stop`` through a model."""

    tree: native.PrefixTree
    start: int
    stop: int
    device: torch.device
    cache: KVCache | None = None  # Holds the nodes before `start`.
    soft_caps: bool = True
    kernels: native.Kernels | None = None  # For a decoding step on a CPU.
    layers: int = 0  # How many attention layers have run.

    @cached_property
    def depths(self) -> np.ndarray:
        return self.tree.depths(self.start, self.stop)

    @cached_property
    def is_tiled(self) -> bool:
        """Whether this pass adds one token to each reply on an accelerator, in fixed shapes."""
        if self.cache is None or not is_asynchronous(self.device):
            return False
        return bool(self.tree.parents(self.start, self.stop).max() < self.start)

    @property
    def rows(self) -> int:
        """The nodes, and the padding after them."""
        nodes = self.stop - self.start
        return tiles.rounded(nodes) if self.is_tiled else nodes

    @cached_property
    def paths(self) -> tuple[np.ndarray, np.ndarray]:
        return self.tree.paths(self.start, self.stop)

    @cached_property
    def as_chains(self) -> chains.Chains | None:
        return chains.Chains.of(self.tree, self.start, self.stop, self.device)

    @cached_property
    def stem(self) -> int:
        """How many of the first nodes are one plain sequence from its start, if many are, or 0."""
        length = int(np.append(self.depths != np.arange(len(self.depths)), True).argmax())
        return length if self.start == 0 and length >= LONG_STEM else 0

    def blocks(self, skip: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Runs of the nodes after the first ``skip``, each with only the keys that it can see."""
        start = self.start + skip
        while start < self.stop:
            # Each block gathers its ancestors' keys again, so deep nodes go in larger blocks.
            size = min(max(64, int(self.depths[start - self.start]) // 2), 1024)
            size = tiles.HEIGHT if self.is_tiled else size
            yield self.tree.block(start, min(start + size, self.stop))
            start += size


@dataclass
class _TreeMask:
    """What a layer is handed in place of a mask: the pass, and its layer type's rule."""

    run: TreePass
    rule: Callable[..., Tensor]
    window: int | None
    dtype: torch.dtype
    _blocks: dict[int, tuple[Tensor, Sequence[Tensor]]] = field(default_factory=dict)

    @cached_property
    def sees_whole_path(self) -> bool:
        if self.window is not None:
            return bool(self.run.depths.max() < self.window)
        return self.rule is causal_mask_function

    def blocks(self, skip: int) -> tuple[Tensor, Sequence[Tensor]]:
        """The slots of all blocks' keys, end to end, and each block's additive mask."""
        if skip not in self._blocks:
            device, slots, biases = self.run.device, [], []
            # In any other dtype, each layer would make and keep a copy of its own.
            is_mixed = torch.is_autocast_enabled(device.type)
            dtype = torch.get_autocast_dtype(device.type) if is_mixed else self.dtype
            for keys, visible in self._visible(skip):
                bias = torch.full(visible.shape, -torch.inf, dtype=dtype, device=device)
                biases.append(bias.masked_fill_(send(visible, device), 0))
                slots.append(keys)
            self._blocks[skip] = send(torch.from_numpy(np.concatenate(slots)), device), biases
        return self._blocks[skip]

    @cached_property
    def as_tiles(self) -> tiles.Tiles:
        slots, visible = zip(*self._visible(0), strict=True)
        return tiles.Tiles(slots, visible, self.run.rows, self.run.device)

    def _visible(self, skip: int) -> Iterator[tuple[np.ndarray, Tensor]]:
        start, zero = skip, torch.zeros(1, 1, dtype=torch.long)
        for keys, key_depths, on_path in self.run.blocks(skip):
            visible = torch.from_numpy(on_path)
            if not self.sees_whole_path:
                depths = torch.from_numpy(self.run.depths[start : start + len(visible), None])
                visible = visible & self.rule(
                    zero, zero, depths, torch.from_numpy(key_depths)[None]
                )
            yield keys, visible
            start += len(visible)


def _tree_mask(
    *,
    config: Any,
    mask_function: Callable[..., Tensor],
    dtype: torch.dtype,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> _TreeMask:
    if use_vmap:
        raise Inexact("it adds an attention rule of its own")
    return _TreeMask(config.tree_pass, mask_function, local_size, dtype)


def _tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _TreeMask,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in ("position_ids", "cache_position"):
            raise Inexact(f"its attention takes {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    return attend_nodes(query, key, value, attention_mask, scale, softcap)[None], None


def attend_nodes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: _TreeMask,
    scale: float,
    softcap: float | None = None,
) -> Tensor:
    """One layer's attention. Each tensor is ``[nodes, heads, dim]``."""
    run = mask.run
    run.layers += 1
    softcap = softcap if run.soft_caps else None
    if run.cache is not None:
        key = run.cache.write((run.layers, "key"), run.start, key.to(value.dtype))
        value = run.cache.write((run.layers, "value"), run.start, value)

    attend: Callable[..., Tensor] = partial(_attend, scale=scale, softcap=softcap)
    if run.is_tiled:
        return mask.as_tiles.attend(query, key, value, attend)
    ordinary = softcap is None and mask.sees_whole_path and key.shape == value.shape
    if ordinary and run.kernels:
        out = query.new_empty(query.shape)
        run.kernels.attend(
            query.numpy(), key.numpy(), value.numpy(), *run.paths, scale, out.numpy()
        )
        return out
    if ordinary and chains.serves(value.device, value.dtype, value.shape[-1]) and run.as_chains:
        return run.as_chains.attend(query, key, value, scale)

    stem = run.stem if ordinary else 0
    blocks: list[tuple[Any, ...]] = [(query[:stem], key[:stem], value[:stem], None)] if stem else []
    if stem < len(query):
        slots, biases = mask.blocks(stem)
        heights, widths = zip(*(bias.shape for bias in biases), strict=True)
        queries = (query[stem:] if stem else query).split(heights)
        keys, values = (x.index_select(0, slots).split(widths) for x in (key, value))
        blocks += zip(queries, keys, values, biases, strict=True)
    outs = [
        attend(*(x.transpose(0, 1)[None] for x in block), bias)[0].transpose(0, 1)
        for *block, bias in blocks
    ]
    return torch.cat(outs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """Each is ``[batch, heads, nodes, dim]``. With no ``bias``, attention is causal."""
    group = query.shape[1] // key.shape[1]
    # Only a CPU fuses a mask with grouped heads.
    if group > 1 and (softcap is not None or is_asynchronous(query.device)):
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    if softcap is None:
        options: dict[str, Any] = {"scale": scale, "enable_gqa": key.shape[1] < query.shape[1]}
        return F.scaled_dot_product_attention(query, key, value, bias, 0.0, bias is None, **options)
    assert bias is not None
    scores = (query @ key.mT * (scale / softcap)).tanh() * softcap + bias
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


AttentionInterface.register(NAME, _tree_attention)
AttentionMaskInterface.register(NAME, _tree_mask)
