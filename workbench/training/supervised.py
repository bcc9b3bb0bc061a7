"""``SFTTrainer`` and ``DPOTrainer``: two losses on a written data set."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch

from workbench.chat.interfaces import Scorer
from workbench.data.pairs import Source, load_conversations, load_pairs
from workbench.objectives.preference import DPOLoss, EncodedPair, PairLoss, encode_pairs
from workbench.objectives.presets import name_of
from workbench.objectives.sft import SFTLoss
from workbench.runs.provenance import settings_of
from workbench.training.batches import DataTrainer, Descent
from workbench.training.settings import Settings
from workbench.training.statistics import wilson
from workbench.wrappers.transformers import TransformersWrapper


class SFTTrainer(DataTrainer):
    """Trains a policy to write what the assistant says in ``rows``.

    Args:
        policy: A ``TransformersWrapper``.
        rows: Conversations, or a file or a list that ``load_conversations`` reads.
        eval_rows: Held-out rows, for ``eval_loss``.
        turns: "all" assistant turns, or only the "last", as after worked examples.
        **options: ``batch_size`` (8); ``out``, ``resume`` and ``callbacks`` as for ``GRPOTrainer``;
            and the fields of ``wb.Settings`` that are not GRPO's, such as ``lr`` and ``seed``.
    """

    def __init__(
        self,
        policy: TransformersWrapper,
        rows: Source,
        *,
        eval_rows: Source | None = None,
        turns: Literal["all", "last"] = "all",
        **options: Any,
    ) -> None:
        self.loss = SFTLoss(policy, turns=turns)
        super().__init__(policy, load_conversations, rows, eval_rows, **options)

    def encode(self, policy: TransformersWrapper, rows: Sequence[Any]) -> Sequence[Any]:
        return self.loss.encode_each(rows)

    def backward(self, batch: Sequence[Any]) -> dict[str, float]:
        with self.policy.accumulating():
            return self.loss.backward(batch)

    def measure(self, held_out: Sequence[Any]) -> dict[str, Any]:
        return {"eval_loss": self.loss(held_out).item(), "rows": len(held_out)}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"objective": "sft", "turns": self.loss.turns}


class DPOTrainer(DataTrainer):
    """Trains a policy to prefer each pair's chosen reply to its rejected one.

    The reference scores a pair the first time that it is drawn, and checkpoints keep the scores.

    Args:
        policy: A ``TransformersWrapper``.
        pairs: Pairs, or a file or a list that ``load_pairs`` reads.
        beta: The higher it is, the nearer the policy stays to the reference.
        loss: "sigmoid", "ipo", "sigmoid_norm", or a function like those.
        reference: By default a frozen copy of the policy as it is now.
        eval_pairs: Held-out pairs, for ``eval_loss`` and the share that is ranked rightly.
        **options: As for ``SFTTrainer``.
    """

    def __init__(
        self,
        policy: TransformersWrapper,
        pairs: Source,
        beta: float = 0.1,
        *,
        loss: str | PairLoss = "sigmoid",
        reference: Scorer | None = None,
        eval_pairs: Source | None = None,
        **options: Any,
    ) -> None:
        self._given = beta, loss, reference
        super().__init__(policy, load_pairs, pairs, eval_pairs, **options)

    def encode(self, policy: TransformersWrapper, rows: Sequence[Any]) -> Sequence[Any]:
        return encode_pairs(policy, rows)

    def make_algorithm(self, policy: TransformersWrapper, settings: Settings) -> Descent:
        beta, loss, reference = self._given
        self.loss = DPOLoss(policy, reference or policy.reference(), beta, loss)
        return _DPO(self.loss, settings, self.source.rows)

    def backward(self, batch: Sequence[Any]) -> dict[str, float]:
        return self.loss.backward(batch)

    def measure(self, held_out: Sequence[Any]) -> dict[str, Any]:
        found = self.loss.measure(held_out)
        low, high = wilson(found["pair_accuracy"], len(held_out))
        figures = {"eval_loss": found.pop("loss"), **found}
        return figures | {"pair_low": low, "pair_high": high, "rows": len(held_out)}

    def describe(self) -> dict[str, Any]:
        config = {"objective": "dpo", "beta": self.loss.beta, "loss": name_of(self.loss.function)}
        return super().describe() | config

    def identify(self) -> dict[str, Any]:
        config, given = super().identify(), self._given[2]
        config["details"] |= settings_of(loss=self.loss.function, reference=given)
        config["details"]["reference_is_given"] = given is not None
        return config


class _DPO(Descent):
    """Saves the reference's scores, since another batch would round them differently."""

    def __init__(self, loss: DPOLoss, settings: Settings, pairs: Sequence[EncodedPair]) -> None:
        super().__init__(loss.policy, settings, loss.backward)
        self.reference, self._pairs = loss.reference, pairs

    def state_dict(self) -> dict[str, Any]:
        unknown = torch.full([2], math.nan)
        scores = [unknown if pair.reference is None else pair.reference for pair in self._pairs]
        return super().state_dict() | {"reference_scores": torch.stack(scores)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for pair, scores in zip(self._pairs, state["reference_scores"], strict=True):
            pair.reference = None if scores.isnan().any() else scores
