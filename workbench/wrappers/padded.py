"""The plain twin of the prefix tree: padded rows through the stock model."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from workbench.chat.predictions import Predictions
from workbench.distributed.sync import causal_lm
from workbench.wrappers.head import from_logits
from workbench.wrappers.live import evaluating
from workbench.wrappers.replies import Replies
from workbench.wrappers.view import view


class PaddedModel:
    """Scores and samples padded batches, on a view or on the model itself.

    Pads are known by length.
    """

    def __init__(self, model: nn.Module, viewed: bool = True) -> None:
        self.model: Any = view(model._modules.get("_orig_mod") or model) if viewed else model
        self.device = causal_lm(model).get_input_embeddings().weight.device
        self._takes = inspect.signature(type(causal_lm(model)).forward).parameters

    def predict(self, tokens: Sequence[Tensor], masks: Sequence[Tensor]) -> tuple[Predictions, int]:
        """The masked tokens' predictions, and the number of tokens that it took."""
        mask = self._pad(masks)[:, 1:]
        logits = self._logits([row[:-1] for row in tokens])[mask]
        rows = torch.arange(len(logits), device=self.device)
        return Predictions(logits, rows, nn.Identity()), mask.numel()

    def score(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], temperature: float, entropy: bool
    ) -> tuple[Tensor, int]:
        """Scores of the masked tokens, row after row, and the number of tokens that it took."""
        (logits, rows, _), computed = self.predict(tokens, masks)
        targets = self._pad(tokens)[self._pad(masks)]
        return from_logits(logits, rows, targets, temperature, entropy), computed

    def opening_logits(self, tokens: Tensor) -> Tensor:
        return self._logits([tokens])[0]

    def decode(self, prompts: Sequence[Tensor], replies: Replies, rows: list[int]) -> int:
        """Sample ``rows`` with left padding and the model's cache; return the tokens computed."""
        ids = self._pad([prompts[row] for row in rows], "left")
        attended = self._pad([torch.ones_like(prompts[row]) for row in rows], "left")
        name = next(n for n in ("cache", "past_key_values", "cache_params") if n in self._takes)
        options: dict[str, Any] = {"use_cache": True, "return_dict": True}
        if "logits_to_keep" in self._takes:
            options["logits_to_keep"] = 1
        while live := [i for i, row in enumerate(rows) if replies.remaining(row)]:
            if "position_ids" in self._takes:
                options["position_ids"] = (attended.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            with evaluating(self.model):
                output = self.model(input_ids=ids, attention_mask=attended, **options)
            options[name] = getattr(output, name)
            replies.draw([rows[i] for i in live], output.logits[live, -1])
            ids = torch.tensor([replies.tokens[row][-1:] for row in rows], device=self.device)
            attended = torch.cat([attended, torch.ones_like(ids)], -1)
        return attended[:, 1:].numel()

    def decode_uncached(self, prompts: Sequence[Tensor], replies: Replies, rows: list[int]) -> int:
        """``decode`` for a model that gets left padding or its own cache wrong."""
        computed = 0
        while rows := [row for row in rows if replies.remaining(row)]:
            so_far = [torch.tensor(prompts[row].tolist() + replies.tokens[row]) for row in rows]
            logits = self._logits(so_far)
            replies.draw(rows, logits[range(len(rows)), [len(row) - 1 for row in so_far]])
            computed += logits.shape[:2].numel()
        return computed

    def _logits(self, tokens: Sequence[Tensor]) -> Tensor:
        # Pads on the right come after every real token, so they can change nothing.
        attended = self._pad([torch.ones_like(row) for row in tokens])
        options = {"attention_mask": attended, "use_cache": False, "return_dict": True}
        with evaluating(self.model):
            return self.model(input_ids=self._pad(tokens), **options).logits

    def _pad(self, rows: Sequence[Tensor], side: str = "right") -> Tensor:
        return pad_sequence(list(rows), batch_first=True, padding_side=side).to(self.device)


def padded_batches(
    lengths: Sequence[int], budget: int, growth: Sequence[int] = (), context: int | None = None
) -> list[list[int]]:
    """Rows of like length, in batches of at most ``budget`` padded tokens or of one row.

    ``growth`` is how many tokens each row may gain. A batch grows as one, and must then still fit
    in the ``context``.
    """
    batches: list[list[int]] = []
    most = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        gain = growth[row] if growth else 0
        most = max(most, gain)
        width = lengths[row] + most
        if not batches or width * (len(batches[-1]) + 1) > budget or width > (context or width):
            batches.append([])
            most = gain
        batches[-1].append(row)
    return batches
