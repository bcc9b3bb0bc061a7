"""Attention for one token of each reply, on an accelerator.

Such a device plans or compiles each shape that it meets, and has no fused kernel for a mask with
grouped heads. So the rows go in tiles of a few fixed sizes, and the query heads that share a key
head are laid end to end, as if they were more rows.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from workbench._base.devices import send

HEIGHT = 64


def rounded(size: int, least: int = 8) -> int:
    """The next power of two."""
    return max(least, 1 << (size - 1).bit_length())


class Tiles:
    """Blocks of up to ``HEIGHT`` rows, padded to one shape.

    Args:
        slots: For each block, where its keys are in the cache.
        visible: For each block, which of those keys each of its rows may see.
        rows: The rows of the pass, with its padding.
    """

    def __init__(
        self,
        slots: Sequence[np.ndarray],
        visible: Sequence[Tensor],
        rows: int,
        device: torch.device,
    ) -> None:
        height, width = min(rows, HEIGHT), rounded(max(map(len, slots)), least=64)
        every_slot = torch.zeros(rows // height, width, dtype=torch.long)
        seen = torch.zeros(rows // height, 1, height, width, dtype=torch.bool)
        seen[..., 0] = True  # A row of padding must see something, or it would become NaN.
        for tile, (own, mask) in enumerate(zip(slots, visible, strict=True)):
            every_slot[tile, : len(own)] = torch.from_numpy(own)
            seen[tile, 0, : len(mask), : len(own)] = mask
        self._slots, self._seen = send(every_slot.flatten(), device), send(seen, device)
        self._biases: dict[int, Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, kernel: Callable[..., Tensor]
    ) -> Tensor:
        """Each is ``[nodes, heads, dim]``, and ``kernel`` takes them in batches, with a bias."""
        tiles, _, height, width = self._seen.shape
        key_heads, group = key.shape[1], query.shape[1] // key.shape[1]
        if group not in self._biases:
            bias = torch.where(self._seen, 0.0, -torch.inf).to(value.dtype)
            self._biases[group] = bias.repeat(1, 1, group, 1)
        query = query.unflatten(0, (tiles, height)).transpose(1, 2)
        query = query.reshape(tiles, key_heads, group * height, -1)
        key, value = (
            x.index_select(0, self._slots).unflatten(0, (tiles, width)).transpose(1, 2)
            for x in (key, value)
        )
        out = kernel(query, key, value, self._biases[group])
        return out.reshape(tiles, key_heads * group, height, -1).transpose(1, 2).flatten(0, 1)
