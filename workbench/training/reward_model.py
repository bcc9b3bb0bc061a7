"""``RewardTrainer``: a reward model, fitted to preference pairs on the loop."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from workbench.chat.history import History, Message
from workbench.data.pairs import Source, load_pairs
from workbench.objectives.bradley_terry import bradley_terry
from workbench.training.batches import DataTrainer
from workbench.training.statistics import wilson
from workbench.transforms.reward_model import RewardModel
from workbench.wrappers.transformers import TransformersWrapper


class RewardTrainer(DataTrainer):
    """Trains a ``RewardModel`` to score each pair's chosen reply above its rejected one.

    Args:
        model: The reward model.
        pairs: Pairs, or a file or a list that ``load_pairs`` reads.
        eval_pairs: Held-out pairs, for the accuracy before and after.
        center: The weight of ``(chosen + rejected)²``, which keeps the scores around 0.
        **options: ``batch_size``, ``out``, ``resume``, ``callbacks``, and settings such as ``lr``
            and ``seed``, as for ``SFTTrainer``.
    """

    model_kind = RewardModel

    def __init__(
        self,
        model: RewardModel,
        pairs: Source,
        *,
        eval_pairs: Source | None = None,
        center: float = 0.0,
        **options: Any,
    ) -> None:
        if not 0 <= center < math.inf:
            raise ValueError(f"center must be 0 or more, not {center}.")
        self.model, self.center = model, center
        # A reward model has every part of a wrapper that the loop uses.
        super().__init__(cast(TransformersWrapper, model), load_pairs, pairs, eval_pairs, **options)

    def encode(self, policy: TransformersWrapper, rows: Sequence[Any]) -> list[list[Tensor]]:
        encoded = []
        for index, pair in enumerate(rows):
            try:
                prompt = History(pair["prompt"], pair.get("tools") or ())
                sides = (pair["chosen"], pair["rejected"])
                replies = (Message("assistant", s) if isinstance(s, str) else s for s in sides)
                encoded.append([self.model.encode(prompt + reply) for reply in replies])
            except ValueError as error:
                raise ValueError(f"Pair {index}: {error}") from None
        return encoded

    def backward(self, batch: Sequence[list[Tensor]]) -> dict[str, float]:
        scores = []
        for part in self.model.micro_batches(batch):
            found = self._scores([batch[index] for index in part])
            (bradley_terry(found[0], found[1], self.center).sum() / len(batch)).backward()
            scores.append(found.detach())
        loss, accuracy, margin = self._figures(torch.cat(scores, 1))
        return {"loss": loss, "train_accuracy": accuracy, "margin": margin}

    def measure(self, held_out: Sequence[list[Tensor]]) -> dict[str, Any]:
        loss, accuracy, margin = self._figures(self._scores(held_out))
        low, high = wilson(accuracy, len(held_out))
        figures = {"accuracy": accuracy, "low": low, "high": high}
        return figures | {"eval_loss": loss, "margin": margin, "pairs": len(held_out)}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"objective": "reward_model", "center": self.center}

    def _scores(self, pairs: Sequence[list[Tensor]]) -> Tensor:
        """``[2, pairs]``: the scores of the chosen replies, and those of the rejected ones."""
        return self.model.score_tokens([row for pair in pairs for row in pair]).view(-1, 2).T

    def _figures(self, scores: Tensor) -> list[float]:
        chosen, rejected = scores
        each = bradley_terry(chosen, rejected, self.center), chosen > rejected, chosen - rejected
        return [float(figure.cpu().double().mean()) for figure in each]
