"""Sampling on a prefix tree, where every node goes through the model once."""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from workbench._base.devices import is_asynchronous, send
from workbench._native.tree import PrefixTree
from workbench.wrappers import kernels
from workbench.wrappers.replies import Replies
from workbench.wrappers.threads import one_torch_thread
from workbench.wrappers.tree import tiles
from workbench.wrappers.tree.attention import KVCache
from workbench.wrappers.tree.model import TreeModel, depth_first
from workbench.wrappers.tree.shortcuts import Tape


def most_rows(device: torch.device, cache_tokens: int) -> int:
    """The most replies that are sampled at once."""
    if not is_asynchronous(device):
        return kernels.MAX_ROWS
    return min(tiles.rounded(cache_tokens // 64), 512)


class TreeDecoder:
    """A tree with its KV cache. It is valid only while the model's weights stay as they are.

    Args:
        model: The language model.
        linear_head: As for ``TreeModel``.
        token_budget: The most nodes in one pass through the model.
        cache_tokens: The most nodes kept. Rows that would not fit wait, and the cache is then
            emptied for them. A single row may exceed it.
        tape: As for ``TreeModel``.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        linear_head: bool,
        token_budget: int,
        cache_tokens: int,
        tape: Tape | None = None,
    ) -> None:
        self.token_budget = token_budget
        self.cache_tokens = cache_tokens
        self._tape, self._computed = tape, 0
        is_native = not torch.is_autocast_enabled("cpu") and kernels.can_decode(model)
        native = kernels.current() if is_native else None
        self._model = TreeModel(model, linear_head=linear_head, native=native, tape=tape)
        self._max_rows = most_rows(self._model.device, cache_tokens)
        self._clear()

    def decode(self, prompts: Sequence[Tensor], replies: Replies) -> int:
        """Finish ``replies``, and return the number of nodes that it took."""
        waiting = deque(row for row in depth_first(prompts) if replies.remaining(row))
        tips: dict[int, int] = {}  # The last node of each row that is being sampled.
        computed = 0
        while waiting or tips:
            self._admit(waiting, tips, prompts, replies)
            new = len(self._tree) - self._computed
            computed += new
            is_native = self._model.native and kernels.wins(new) and new <= kernels.MAX_ROWS
            with one_torch_thread() if is_native else nullcontext():
                self._step(tips, replies)
            tips = {
                row: self._tree.child(tip, replies.tokens[row][-1])
                for row, tip in tips.items()
                if replies.remaining(row)
            }
        return computed

    def _admit(
        self, waiting: deque[int], tips: dict[int, int], prompts: Sequence[Tensor], replies: Replies
    ) -> None:
        """Fill the places that finished rows have left, as far as the cache has room."""
        promised = sum(map(replies.remaining, tips))
        while waiting and len(tips) < self._max_rows:
            prompt, limit = prompts[waiting[0]], replies.remaining(waiting[0])
            if len(self._tree) + promised + len(prompt) + limit > self.cache_tokens:
                if tips:
                    break
                self._clear()
            tips[waiting.popleft()] = int(self._tree.insert(prompt.numpy())[-1])
            promised += limit
        needed = len(self._tree) + promised
        room = max(needed, min(tiles.rounded(needed), self.cache_tokens))
        self._cache.capacity = room + self._max_rows  # A pass may be padded.

    def _step(self, tips: dict[int, int], replies: Replies) -> None:
        model = self._model
        while (start := self._computed) < len(self._tree):
            stop = min(start + self.token_budget, len(self._tree))
            self._cache.write("hidden", start, model.hidden(self._tree, start, stop, self._cache))
            self._computed = stop
        places: Sequence[np.ndarray] = np.unique(list(tips.values()), return_inverse=True)
        if is_asynchronous(model.device):
            places = tuple(np.resize(each, tiles.rounded(len(tips))) for each in places)
        nodes, sources = (send(torch.from_numpy(each), model.device) for each in places)
        replies.draw(list(tips), model.logits(self._cache.read("hidden", nodes)), sources)

    def _clear(self) -> None:
        self._tree, self._cache = PrefixTree(), KVCache()
        self._computed = 0
        if self._tape is not None:
            self._tape.begin(self._tree)
