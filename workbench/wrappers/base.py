"""What both wrappers do alike: read a checkpoint's settings, and check their arguments."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.chat.format import ChatFormat
from workbench.chat.interfaces import Sample, Sampling
from workbench.chat.policy import ChatPolicy
from workbench.distributed.sync import causal_lm

_FORMAT_OPTIONS = ("inline_tools", "template_args")
_TRUNCATIONS = {"top_k", "top_p", "min_p", "typical_p", "repetition_penalty"}


def refuse_truncation(options: dict[str, Any]) -> None:
    if refused := sorted(_TRUNCATIONS & options.keys()):
        raise ValueError(
            f"{refused[0]} would make the sampled distribution differ from the trained one. "
            "Lower the temperature instead."
        )


def refuse_encoder(config: dict[str, Any]) -> None:
    if config.get("is_encoder_decoder"):
        raise ValueError(
            f"A {config.get('model_type')} model is an encoder-decoder, which is not supported. "
            "Use a causal (decoder-only) language model."
        )


class Wrapper(ChatPolicy):
    """A policy around a transformers model, whose stop ids and context length it takes."""

    def __init__(self, model: Any, tokenizer: Any, seed: int | None, **options: Any) -> None:
        refuse_truncation(options)
        model = causal_lm(model)
        refuse_encoder(model.config.to_dict())
        config = model.config.get_text_config()
        if not isinstance(tokenizer, ChatFormat):
            ids: list[int] = []
            for settings in (config, getattr(model, "generation_config", None)):
                found = getattr(settings, "eos_token_id", None)
                ids += [found] if isinstance(found, int) else found or []
            own = {key: options.pop(key) for key in _FORMAT_OPTIONS if key in options}
            tokenizer = ChatFormat(tokenizer, stop_ids=ids, **own)
        super().__init__(tokenizer, context_length=_context_length(config), **options)
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)

    @property
    def tokenizer(self) -> Any:
        return self.format.tokenizer

    def sample(
        self,
        prompts: Sequence[Tensor],
        max_new_tokens: Sequence[int],
        sampling: Sampling | None = None,
    ) -> list[Sample]:
        """A reply to each prompt, up to and with its stop token. Temperature 0 is greedy."""
        sampling = sampling or Sampling(self.temperature, self.generator)
        return self._sample_checked(
            self._checked(prompts, max_new_tokens), list(max_new_tokens), sampling
        )

    @abstractmethod
    def _sample_checked(
        self, prompts: list[Tensor], limits: list[int], sampling: Sampling
    ) -> list[Sample]:
        """``sample``, for arguments that have been checked."""

    @abstractmethod
    def _embeddings(self) -> Tensor:
        """The model's input embeddings, with one row for each token id."""

    def _checked(self, rows: Sequence[Tensor], growth: Sequence[int]) -> list[Tensor]:
        """The rows as int64 on the CPU, if each can grow by its ``growth`` and still fit."""
        rows, words = [torch.as_tensor(row).cpu() for row in rows], len(self._embeddings())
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
            if self.context_length is not None and len(row) + more > self.context_length:
                raise ValueError(
                    f"Row {number} needs {len(row) + more} tokens, but the model is exact only up "
                    f"to {self.context_length}. Shorten it, or use a model with a longer context."
                )
        return [row.long() for row in rows]

    def _scoring_arguments(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], temperature: float | None
    ) -> tuple[list[Tensor], list[Tensor], float]:
        """The arguments of ``log_probs``, checked. A greedy policy scores at temperature 1."""
        tokens = self._checked(tokens, [0] * len(tokens))
        masks = [torch.as_tensor(mask).to("cpu", torch.bool) for mask in masks]
        if [mask.shape for mask in masks] != [row.shape for row in tokens]:
            raise ValueError("Each row needs a mask with one entry for each of its tokens.")
        if any(mask[0] for mask in masks):
            raise ValueError("A row's first token has no context to be scored in. Unmask it.")
        return tokens, masks, (self.temperature if temperature is None else temperature) or 1.0


def _context_length(config: Any) -> int | None:
    """The longest sequence whose tokens' log-probs do not depend on what comes after them."""
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        # Past this length longrope changes the frequencies of every position, earlier ones too.
        # Dynamic RoPE does so past max_position_embeddings.
        if settings.get("rope_type") == "longrope":
            limits.append(settings["original_max_position_embeddings"])
    return min((limit for limit in limits if limit and limit > 0), default=None)
