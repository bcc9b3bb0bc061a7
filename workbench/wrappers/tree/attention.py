"""Attention along a prefix tree, plugged into transformers as an attention implementation.

The model gets some nodes of the tree as one row, each with its depth as its position. A node
attends to its ancestors and itself. The model's own mask rule, such as a sliding window, is
applied to the depths, so each layer type keeps its meaning.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from workbench._native import tree as native
from workbench.wrappers.tree import chains

NAME = "workbench_tree"


class KVCache:
    """Keys and values by layer, where a node's slot is its number. Branches share their trunk."""

    def __init__(self) -> None:
        self.capacity = 0
        self._stores: dict[object, Tensor] = {}

    def write(self, name: object, start: int, values: Tensor) -> Tensor:
        """Store ``values`` from slot ``start`` on, and return all slots up to their end."""
        stop = start + len(values)
        store = self._stores.get(name)
        if store is None or len(store) < stop:
            grown = values.new_empty(max(self.capacity, stop, 2 * start), *values.shape[1:])
            if store is not None:
                grown[:start] = store[:start]
            store = self._stores[name] = grown
        store[start:stop] = values
        return store[:stop]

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
    kernel_threads: int = 0  # 0 leaves the native kernel out.
    layers: int = 0  # How many attention layers have run.

    @cached_property
    def depths(self) -> np.ndarray:
        return self.tree.depths(self.start, self.stop)

    @cached_property
    def paths(self) -> tuple[np.ndarray, np.ndarray]:
        return self.tree.paths(self.start, self.stop)

    @cached_property
    def as_chains(self) -> chains.Chains | None:
        return chains.Chains.of(self.tree, self.start, self.stop, self.device)

    @cached_property
    def blocks(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Runs of nodes, each with the few keys that it can see; there is no N × N mask."""
        blocks, start = [], self.start
        while start < self.stop:
            # Each block gathers its ancestors' keys again, so deep nodes go in larger blocks.
            size = min(max(64, int(self.depths[start - self.start]) // 2), 1024)
            blocks.append(self.tree.block(start, min(start + size, self.stop)))
            start += size
        return blocks


@dataclass
class _TreeMask:
    """What a layer is handed in place of a mask: the pass, and its layer type's rule."""

    run: TreePass
    rule: Callable[..., Tensor]
    window: int | None
    dtype: torch.dtype

    @cached_property
    def sees_whole_path(self) -> bool:
        if self.window is not None:
            return bool(self.run.depths.max() < self.window)
        return self.rule is causal_mask_function

    @cached_property
    def blocks(self) -> tuple[Tensor, list[Tensor]]:
        """The slots of all blocks' keys, end to end, and each block's additive mask."""
        biases, start, zero = [], 0, torch.zeros(1, 1, dtype=torch.long)
        for _, key_depths, on_path in self.run.blocks:
            visible = torch.from_numpy(on_path)
            if not self.sees_whole_path:
                depths = torch.from_numpy(self.run.depths[start : start + len(visible), None])
                visible = visible & self.rule(
                    zero, zero, depths, torch.from_numpy(key_depths)[None]
                )
            bias = torch.zeros(visible.shape, dtype=self.dtype).masked_fill_(~visible, -torch.inf)
            biases.append(bias.to(self.run.device, non_blocking=True))
            start += len(visible)
        slots = torch.from_numpy(np.concatenate([keys for keys, _, _ in self.run.blocks]))
        return slots.to(self.run.device, non_blocking=True), biases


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
        raise NotImplementedError("it adds an attention rule of its own")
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
            raise NotImplementedError(f"its attention takes {name}")
    run = attention_mask.run
    run.layers += 1
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    softcap = softcap if run.soft_caps else None
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))  # [nodes, heads, dim]
    if run.cache is not None:
        key = run.cache.write((run.layers, "key"), run.start, key)
        value = run.cache.write((run.layers, "value"), run.start, value)

    ordinary = softcap is None and attention_mask.sees_whole_path and key.shape == value.shape
    if ordinary and run.kernel_threads:
        out = native.attend(
            query.numpy(), key.numpy(), value.numpy(), *run.paths, scale, run.kernel_threads
        )
        return torch.from_numpy(out)[None], None
    if ordinary and chains.serves(value.device, value.dtype, value.shape[-1]) and run.as_chains:
        return run.as_chains.attend(query, key, value, scale)[None], None

    slots, biases = attention_mask.blocks
    heights, widths = zip(*(bias.shape for bias in biases), strict=True)
    queries = query.split(heights)
    keys, values = (x.index_select(0, slots).split(widths) for x in (key, value))
    blocks = zip(queries, keys, values, biases, strict=True)
    return torch.cat([_attend(*block, scale, softcap) for block in blocks])[None], None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, softcap: float | None
) -> Tensor:
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    if softcap is None:
        out = F.scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=True)
    else:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = (query @ key.mT * (scale / softcap)).tanh() * softcap + bias
        out = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    return out[0].transpose(0, 1)


AttentionInterface.register(NAME, _tree_attention)
AttentionMaskInterface.register(NAME, _tree_mask)
