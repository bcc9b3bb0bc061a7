"""A causal language model run on the nodes of a prefix tree."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench._base.devices import send
from workbench._native.tree import Kernels, PrefixTree
from workbench.chat.predictions import Predictions
from workbench.distributed.sync import causal_lm
from workbench.wrappers import head, kernels, live
from workbench.wrappers.tree import attention, fused, shortcuts, whole_layer
from workbench.wrappers.view import view

OPENING = 256  # The most tokens for which `opening_logits` works.


class TreeModel:
    """A view of a model, split into its trunk (with tree attention) and its head.

    Args:
        model: A transformers causal language model, with or without peft adapters.
        linear_head: Whether the logits are known to be just the output of ``lm_head``.
        native: The kernels to decode with, if any. They give no gradients.
        tape: Where to record the linear layers' outputs, for a training pass to read back.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        linear_head: bool = False,
        native: Kernels | None = None,
        tape: shortcuts.Tape | None = None,
    ) -> None:
        self.model = view(causal_lm(model))
        self.device = self.model.get_input_embeddings().weight.device
        self.linear_head = linear_head
        self.native = native
        self._tape = tape
        trunk = self.model.get_decoder()
        # Run alone, such a model soft-caps its attention scores unless it is set to use sdpa.
        self._soft_caps = trunk.config._attn_implementation != "sdpa"
        stock, self._config = trunk.config, copy.deepcopy(trunk.config)
        self._config._attn_implementation = attention.NAME
        for module in trunk.modules():
            if module.__dict__.get("config") is stock:
                module.__dict__["config"] = self._config
        self._may_fuse = fused.serves(trunk)
        if native and self._may_fuse:
            whole_layer.use(trunk, native, tape)
            fused.fuse(trunk, native)
        if native:
            kernels.use_native_linear(self.model, native)
        if tape is not None:
            tape.record(trunk)
        # The head is the whole model with a trunk that passes its input on, so that whatever the
        # model does to its logits, such as scaling or capping them, is done.
        self._trunk = trunk.forward
        self._output_type: Any = None
        trunk.forward = self._pass_on

    def _pass_on(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return self._output_type(last_hidden_state=inputs_embeds)

    def hidden(
        self, tree: PrefixTree, start: int, stop: int, cache: attention.KVCache | None = None
    ) -> Tensor:
        """The nodes' final hidden states, then any padding. ``cache`` holds the earlier nodes."""
        native = self.native if stop - start <= kernels.MAX_ROWS else None
        run = self._config.tree_pass = attention.TreePass(
            tree, start, stop, self.device, cache, self._soft_caps, native
        )
        if self._tape is not None:
            self._tape.expect(tree, start, stop)
        tokens, depths = (
            self._tensor(np.resize(each, run.rows))[None]
            for each in (tree.tokens(start, stop), run.depths)
        )
        output = self._trunk(
            input_ids=tokens,
            position_ids=depths,
            # Without a mask, transformers reads positions that start again as packed sequences.
            attention_mask=torch.ones_like(tokens),
            use_cache=False,
            return_dict=True,
        )
        self._config.tree_pass, self._output_type = None, type(output)
        if run.layers < self._config.num_hidden_layers:
            raise attention.Inexact("some of its layers mix tokens without the attention interface")
        return output.last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        if self.linear_head:
            return self.model.get_output_embeddings()(hidden)
        return self.model(inputs_embeds=hidden[None], use_cache=False, return_dict=True).logits[0]

    def predict(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], quick: shortcuts.Pass | None = None
    ) -> tuple[Predictions, int]:
        """The masked tokens' predictions, and the number of nodes that it took."""
        tree = PrefixTree()
        nodes = {row: tree.insert(tokens[row][:-1].numpy()) for row in depth_first(tokens)}
        sources = [nodes[row][mask[1:].numpy()] for row, mask in enumerate(masks)]
        needed, rows = map(self._tensor, np.unique(np.concatenate(sources), return_inverse=True))
        if quick is not None:
            if self._may_fuse:
                fused.fuse(self.model.get_decoder(), kernels.current())
            quick.apply(
                self.model.get_decoder(), [tokens[row][:-1] for row in nodes], nodes.values()
            )
        hidden = self.hidden(tree, 0, len(tree))
        self._opening = hidden.detach()[self._tensor(nodes[0][:OPENING])]
        return Predictions(hidden.index_select(0, needed), rows, self.logits), len(tree)

    def score(
        self,
        tokens: Sequence[Tensor],
        masks: Sequence[Tensor],
        temperature: float,
        entropy: bool,
        quick: shortcuts.Pass | None = None,
    ) -> tuple[Tensor, int]:
        """Scores of the masked tokens, row after row, and the number of nodes that it took."""
        (hidden, rows, _), computed = self.predict(tokens, masks, quick)
        targets = torch.cat([row[mask] for row, mask in zip(tokens, masks, strict=True)])
        targets = send(targets, self.device)
        layer = self.model.get_output_embeddings()
        if (
            self.linear_head
            and not entropy
            and type(layer) is nn.Linear
            and layer.bias is None
            and not live.is_hooked(layer)
            and layer.weight.dtype == hidden.dtype == torch.float32
            and not torch.is_autocast_enabled(self.device.type)
        ):
            direct = quick is not None and shortcuts.can_add_to(layer.weight)
            keeps = quick is not None
            scores = head.fused(layer.weight, hidden, rows, targets, temperature, direct, keeps)
        else:
            words = self._config.vocab_size
            scores = head.chunked(self.logits, words, hidden, rows, targets, temperature, entropy)
        return scores, computed

    def opening_logits(self, tokens: Tensor) -> Tensor:
        """The logits for ``tokens``, which begin the first row that ``score`` was given."""
        return self.logits(self._opening[: len(tokens)])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return send(torch.from_numpy(array), self.device)


def depth_first(tokens: Sequence[Tensor]) -> list[int]:
    """Row numbers in an order where rows that share a prefix are neighbours."""
    return sorted(range(len(tokens)), key=lambda row: tokens[row].tolist())


def micro_batches(tokens: Sequence[Tensor], budget: int) -> list[list[int]]:
    """Rows in runs of at most ``budget`` nodes, beside the prefix that a whole run shares.

    That prefix is free because splitting the run would only compute it again. For the same reason
    a run ends, within its second half, where the next row has least in common with it.
    """
    order = depth_first(tokens)
    rows = [tokens[row].numpy() for row in order]
    shared = [0, *itertools.starmap(_common_length, itertools.pairwise(rows))]
    batches, start = [], 0
    while start < len(rows):
        stop, nodes, common = start + 1, len(rows[start]), len(rows[start])
        while stop < len(rows):
            nodes, common = nodes + len(rows[stop]) - shared[stop], min(common, shared[stop])
            if nodes - common > budget:
                stop = min(range(stop, (start + stop) // 2, -1), key=shared.__getitem__)
                break
            stop += 1
        batches.append(order[start:stop])
        start = stop
    return batches


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    overlap = min(len(a), len(b))
    return int(np.append(a[:overlap] != b[:overlap], True).argmax())
