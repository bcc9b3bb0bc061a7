"""Things to colour tokens by in ``wb.show``: any values of your own, and three ready-made kinds."""

import math
from collections.abc import Callable, Sequence, Sized
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from workbench.chat.format import ChatFormat
from workbench.chat.interfaces import Scorer
from workbench.chat.ragged import values
from workbench.objectives.distillation import Direction, DistillLoss, Predictor

__all__ = ["change", "implicit_reward", "teacher_kl"]


@dataclass(frozen=True, eq=False)
class TokenValues:
    """A number for each token, with a name and a scale, to pass as the ``color`` of ``wb.show``.

    Args:
        name: What the legend and the tooltips call the values.
        values: For each episode, a number for each of its tokens or for each sampled one. NaN
            stands for "not measured". A function from the episodes to such a list will also do.
        low: The value that gets the deepest orange. By default it follows the values shown.
        high: The value that gets the deepest blue. 0, or the end nearest to it, has no colour.
        format: The ``ChatFormat`` that turns written rows into tokens.
    """

    name: str
    values: Sequence[Any] | Callable[[TensorDictBase], Sequence[Any]]
    _: KW_ONLY
    low: float | None = None
    high: float | None = None
    format: ChatFormat | None = None

    def __post_init__(self) -> None:
        ends = [end for end in (self.low, self.high) if end is not None]
        if not all(map(math.isfinite, ends)) or (len(ends) == 2 and ends[0] >= ends[1]):
            raise ValueError(f"low and high must be finite, with low below high, not {ends}.")

    @torch.no_grad()
    def of(self, batch: TensorDictBase) -> list[Tensor]:
        """For each episode, a tensor as long as its tokens."""
        masks = values(batch, ("masks", "full"))
        given = self.values(batch) if callable(self.values) else self.values
        if not isinstance(given, Sized) or len(given) != len(masks):
            has = len(given) if isinstance(given, Sized) else f"{given!r:.60}"
            raise ValueError(
                f"There are {len(masks)} episodes, but {self.name!r} has values for {has}. Give a "
                "list with a row of numbers for each episode. A pair counts as two."
            )
        rows = [torch.as_tensor(row).detach().cpu().double() for row in given]
        for number, (row, mask) in enumerate(zip(rows, masks, strict=True)):
            if row.shape == (int(mask.sum()),):
                rows[number] = row.new_zeros(len(mask)).masked_scatter(mask.bool(), row)
            elif row.shape != mask.shape:
                raise ValueError(
                    f"Episode {number} has {len(mask)} tokens, of which {int(mask.sum())} are "
                    f"sampled, but {self.name!r} has values of shape {list(row.shape)} for it. "
                    "Give one value for each token, or for each sampled token."
                )
        return rows


def change(before: Scorer, after: Scorer) -> TokenValues:
    """How much likelier each token has become: ``log after - log before``, at temperature 1."""
    return _log_ratio("change in log-prob", 1.0, after, before)


def implicit_reward(policy: Scorer, reference: Scorer, beta: float = 0.1) -> TokenValues:
    """DPO's reward, ``beta × (log policy - log reference)``. A reply's is its tokens' sum."""
    return _log_ratio("implicit reward", beta, policy, reference)


def teacher_kl(
    policy: Predictor, teacher: Predictor, direction: Direction = "reverse"
) -> TokenValues:
    """The KL between the two models' whole distributions, as ``DistillTrainer`` takes it."""
    loss = DistillLoss(policy, teacher, direction)

    def divergences(batch: TensorDictBase) -> list[Tensor]:
        _check_tokens(batch, policy.format)
        return loss.per_token(batch)

    return TokenValues(f"{direction} KL to the teacher", divergences, low=0, format=policy.format)


def _log_ratio(name: str, scale: float, top: Scorer, bottom: Scorer) -> TokenValues:
    for model in (top, bottom):
        if not isinstance(model, Scorer):
            raise TypeError(f"Give two policies, such as TransformersWrapper, not {model!r:.80}.")
    formats = [model.format for model in (top, bottom) if hasattr(model, "format")]
    if len(formats) == 2 and formats[0].tokenizer.get_vocab() != formats[1].tokenizer.get_vocab():
        raise ValueError(
            "The two models have different tokenizers, so they cannot be compared token by token. "
            "Use two models of one family."
        )

    def ratios(batch: TensorDictBase) -> list[Tensor]:
        for format in formats[:1]:
            _check_tokens(batch, format)
        rows = values(batch, ("tokens", "full")), values(batch, ("masks", "full"))
        both = (model.log_probs(*rows, temperature=1.0) for model in (top, bottom))
        return [scale * (ours.cpu() - theirs.cpu()) for ours, theirs in zip(*both, strict=True)]

    return TokenValues(name, ratios, format=formats[0] if formats else None)


def _check_tokens(batch: TensorDictBase, format: ChatFormat) -> None:
    """Another tokenizer's ids would be scored without an error, as other words."""
    ids, text = values(batch, ("tokens", "full"))[0].tolist(), values(batch, ("text", "full"))[0]
    decoded = format.tokenizer.decode([token for token in ids if token < len(format.tokenizer)])
    theirs, ours = ("".join(c for c in t if c.isascii() and c.isalnum()) for t in (decoded, text))
    if ours[-40:].lower() not in theirs.lower():
        raise ValueError(
            "These episodes were sampled with another tokenizer than the models have. Sample them "
            "with a model of the same family."
        )
