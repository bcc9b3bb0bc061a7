"""What every wrapper checks in its arguments, and reads from a checkpoint's settings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.chat.format import ChatFormat
from workbench.wrappers.view import causal_lm

_FORMAT_OPTIONS = ("inline_tools", "template_args")
_TRUNCATIONS = {"top_k", "top_p", "min_p", "typical_p", "repetition_penalty"}


def refuse_truncation(options: dict[str, Any]) -> None:
    if refused := sorted(_TRUNCATIONS & options.keys()):
        raise ValueError(
            f"{refused[0]} would make the sampled distribution differ from the trained one. "
            "Lower the temperature instead."
        )


def chat_format(tokenizer: Any, model: Any, options: dict[str, Any]) -> ChatFormat:
    """The format, with the model's stop ids. Its own options are taken out of ``options``."""
    if isinstance(tokenizer, ChatFormat):
        return tokenizer
    model = causal_lm(model)
    ids: list[int] = []
    for config in (model.config.get_text_config(), getattr(model, "generation_config", None)):
        found = getattr(config, "eos_token_id", None)
        ids += [found] if isinstance(found, int) else found or []
    own = {key: options.pop(key) for key in _FORMAT_OPTIONS if key in options}
    return ChatFormat(tokenizer, stop_ids=ids, **own)


def token_rows(
    rows: Sequence[Tensor], growth: Sequence[int], words: int, context_length: int | None
) -> list[Tensor]:
    """The rows as int64 on the CPU, if each can grow by its ``growth`` and still fit."""
    rows = [torch.as_tensor(row).cpu() for row in rows]
    for number, (row, more) in enumerate(zip(rows, growth, strict=True)):
        if row.ndim != 1 or len(row) == 0 or row.is_floating_point():
            raise ValueError(
                f"Row {number} must be a 1-D tensor of one or more token ids, not "
                f"{row.dtype} of shape {list(row.shape)}."
            )
        if row.min() < 0 or row.max() >= words:
            raise ValueError(
                f"Row {number} has a token id outside the model's 0 to {words - 1}. "
                "Use the model's own tokenizer."
            )
        if context_length is not None and len(row) + more > context_length:
            raise ValueError(
                f"Row {number} needs {len(row) + more} tokens, but the model is exact only up "
                f"to {context_length}. Shorten it, or use a model with a longer context."
            )
    return [row.long() for row in rows]


def mask_rows(masks: Sequence[Tensor], tokens: Sequence[Tensor]) -> list[Tensor]:
    masks = [torch.as_tensor(mask).to("cpu", torch.bool) for mask in masks]
    if [mask.shape for mask in masks] != [row.shape for row in tokens]:
        raise ValueError("Each row needs a mask with one entry for each of its tokens.")
    if any(mask[0] for mask in masks):
        raise ValueError("A row's first token has no context to be scored in. Unmask it.")
    return masks
