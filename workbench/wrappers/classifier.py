"""Running a sequence classifier with one label: on a prefix tree, or on padded rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench._native.tree import PrefixTree
from workbench.chat.ragged import pad
from workbench.distributed.sync import causal_lm
from workbench.wrappers import live
from workbench.wrappers.base import _context_length
from workbench.wrappers.padded import padded_batches
from workbench.wrappers.tree.model import TreeModel, depth_first, micro_batches
from workbench.wrappers.view import checkpoint_layers, view


class Classifier:
    """Gives each row of token ids the score that the stock model gives it alone, without dropout.

    The tree is used for a causal model whose ``score`` layer reads the last token, and only after
    it has agreed with the stock model on a few rows. For a model that reads segment ids, as BERT
    does, ``separator`` is the token that ends the first segment.
    """

    def __init__(self, model: Any, try_tree: bool, separator: int | None) -> None:
        self._checkpointing, self._separator = False, separator
        self.model, self._config = model, model.config.get_text_config()
        self.context_length = _context_length(self._config)
        self._tree_is_exact = try_tree and hasattr(causal_lm(model), "score") and self._try_tree()

    @property
    def on_tree(self) -> bool:
        """The tree runs the trunk and the head apart, which would bypass a hook around them."""
        inner = causal_lm(self.model)
        return self._tree_is_exact and not live.is_hooked(self.model, inner, inner.base_model)

    def passes(self, groups: Sequence[Sequence[Tensor]], budget: int) -> list[list[int]]:
        """The numbers of groups of rows, in batches of about ``budget`` tokens."""
        if self.on_tree:  # A group counts as one row, which has each part once.
            return micro_batches([_joined(rows) for rows in groups], budget)
        return padded_batches([len(rows) * max(map(len, rows)) for rows in groups], budget)

    def scores(self, rows: Sequence[Tensor], checkpointing: bool) -> Tensor:
        """``[rows]``, from one pass through the model."""
        self._checkpointing = checkpointing
        return (self._tree(rows) if self.on_tree else self._padded(rows)).float()

    def _padded(self, rows: Sequence[Tensor]) -> Tensor:
        pad_id = self._config.pad_token_id
        if pad_id is None and len(rows) > 1:  # transformers finds the end of a row by that id.
            return torch.cat([self._padded([row]) for row in rows])
        ids, real = pad([row.to(self.model.device) for row in rows], value=pad_id or 0)
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": real.long()}
        if getattr(self._config, "use_cache", False):
            inputs["use_cache"] = False
        if self._separator is not None:
            inputs["token_type_ids"] = segments(ids, self._separator)
        return self._prepared(view(self.model))(**inputs).logits[:, 0]

    def _tree(self, rows: Sequence[Tensor]) -> Tensor:
        model, tree, ends = TreeModel(self.model), PrefixTree(), [0] * len(rows)
        for number in depth_first(rows):
            row = rows[number].numpy()
            # transformers reads the last token that is not the pad id, which may also end a turn.
            last = (row != self._config.pad_token_id).nonzero()[0].max(initial=0)
            ends[number] = int(tree.insert(row[: last + 1])[-1])
        self._prepared(model.model)
        hidden = model.hidden(tree, 0, len(tree))
        states = hidden.index_select(0, torch.tensor(ends, device=hidden.device))
        return model.model.score(states)[:, 0]

    def _prepared(self, model_view: Any) -> Any:
        if self._checkpointing and torch.is_grad_enabled():
            checkpoint_layers(model_view)
        return model_view

    @torch.no_grad()
    def _try_tree(self) -> bool:
        words = len(self.model.get_input_embeddings().weight)
        ids = torch.arange(1, 13) * (words // 14 or 1) % words
        first, other, last = (torch.cat([ids[:3], ids[at : at + 3]]) for at in (3, 6, 9))
        try:
            with torch.autocast(self.model.device.type, enabled=False):
                found, again = self._tree([first, last]), self._tree([other, last])
                wanted = self._padded([first, last])
        except (AttributeError, TypeError, ValueError, RuntimeError, LookupError):
            return False
        tolerance = 1e-4 if self.model.dtype.itemsize >= 4 else 0.05
        # A leak between branches may be small, but only without one is no bit of a score changed.
        return torch.equal(found[1], again[1]) and found.allclose(wanted, tolerance, tolerance)


def segments(ids: Tensor, separator: int) -> Tensor:
    """0 up to and with each row's first separator, and 1 after it."""
    ends = (ids == separator).long()
    return (ends.cumsum(-1) - ends).clamp(max=1)


def _joined(rows: Sequence[Tensor]) -> Tensor:
    """The first row, and then each other row from where it departs from the first."""
    first, *others = rows
    shared = [int((row[: len(first)] == first[: len(row)]).cumprod(0).sum()) for row in others]
    return torch.cat([first, *(row[start:] for row, start in zip(others, shared, strict=True))])
