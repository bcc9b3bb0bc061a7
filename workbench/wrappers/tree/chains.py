"""Tree attention on a GPU as one call of the variable-length FlashAttention kernel.

A chain is a run of nodes, each the child of the one before. Its queries are the end of the path to
its last node, so causal attention over that path's keys is attention along the tree.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from workbench._base.devices import is_asynchronous, is_out_of_memory, send
from workbench._native.tree import PrefixTree

# Each chain gathers its ancestors' keys anew. Past this many a node, blocks need less memory.
MAX_KEYS_A_NODE = 8


@dataclass(frozen=True)
class Chains:
    slots: Tensor  # The nodes on every chain's path, end to end.
    query_edges: Tensor
    key_edges: Tensor
    longest: tuple[int, int]

    @classmethod
    def of(cls, tree: PrefixTree, start: int, stop: int, device: torch.device) -> Self | None:
        """The nodes ``start`` to ``stop`` as chains, or None if those would be too short."""
        breaks = np.flatnonzero(tree.parents(start + 1, stop) != np.arange(start, stop - 1)) + 1
        query_edges = np.array([0, *breaks, stop - start])
        lengths = tree.depths(start, stop)[query_edges[1:] - 1] + 1
        if lengths.sum() > MAX_KEYS_A_NODE * (stop - start):
            return None
        slots = np.concatenate([tree.paths(end - 1, end)[0] for end in start + query_edges[1:]])
        edges = (query_edges.astype(np.int32), np.cumsum([0, *lengths], dtype=np.int32))
        a, b, c = (send(torch.from_numpy(x), device) for x in (slots, *edges))
        return cls(a, b, c, (int(np.diff(query_edges).max()), int(lengths.max())))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Each is ``[nodes, heads, dim]``. Under autocast, only the values have its dtype."""
        key = key.to(value.dtype).index_select(0, self.slots)
        query, value = query.to(value.dtype).contiguous(), value.index_select(0, self.slots)
        edges = self.query_edges, self.key_edges, *self.longest
        out = varlen_attn(
            query, key, value, *edges, scale=scale, window_size=(-1, 0), enable_gqa=True
        )
        assert isinstance(out, Tensor)
        return out


def serves(device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    half = dtype in (torch.bfloat16, torch.float16)
    return is_asynchronous(device) and half and kernel_agrees(device, dtype, dim)


@cache
def kernel_agrees(device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    """Try the kernel once on this device, gradients too, against attention with a mask."""
    tree = PrefixTree()
    tree.insert(np.arange(5))
    tree.insert(np.array([0, 1, 7, 8]))
    chains, visible = Chains.of(tree, 0, 7, device), torch.from_numpy(tree.block(0, 7)[2])
    assert chains is not None
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        # Or a checkpointed layer that asks first would count these tensors as its own.
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
    ):
        drawn = torch.randn(7, 8, dim, generator=torch.Generator().manual_seed(0)).to(dtype)
        leaf = drawn.float().requires_grad_()
        q, k, v = leaf.transpose(0, 1)[None].split([4, 2, 2], 1)
        wanted = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(
            0, 1
        )
        try:
            q, k, v = leaf.to(device, dtype).split([4, 2, 2], 1)
            out = chains.attend(q, k, v, dim**-0.5).float().cpu()
            slopes = [torch.autograd.grad(x.sum(), leaf)[0] for x in (out, wanted)]
        except (RuntimeError, TypeError) as error:  # An older GPU or torch, or an odd head size.
            if is_out_of_memory(error):  # That is no answer, and must not be remembered as one.
                raise
            return False
    return out.allclose(wanted, 0.05, 0.05) and slopes[0].allclose(slopes[1], 0.05, 0.1)
