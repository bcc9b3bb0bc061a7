"""What every trainer on a written data set shares: its batches, its update and its record."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch

from workbench._base.arguments import as_count
from workbench.chat.interfaces import Scorer, Trainable
from workbench.chat.sources import PromptList
from workbench.data.pairs import Source
from workbench.runs.provenance import rows_digest
from workbench.runs.run import Run
from workbench.training.learner import Learner
from workbench.training.policy_loop import PolicyLoop
from workbench.training.settings import Settings
from workbench.wrappers.transformers import TransformersWrapper

SHARED_SETTINGS = (
    *("lr", "warmup", "schedule", "decay_steps", "max_grad_norm", "seed"),
    *("eval_every", "checkpoint_every", "keep_checkpoints", "keep_best"),
)
GRPO_SETTINGS = {field.name for field in fields(Settings)} - {*SHARED_SETTINGS}


@dataclass
class Batches:
    """A source that goes through ``rows`` in a new order on each pass.

    A batch follows from its step's number, so there is no state to save.
    """

    rows: Sequence[Any]
    batch_size: int
    seed: int = 0

    def __call__(self, step: int) -> Sequence[Any]:
        order = PromptList(self.rows, seed=self.seed, position=(step - 1) * self.batch_size)
        return order.next_prompts(self.batch_size)


class Descent(Learner):
    """Takes one optimiser step for each batch, on the gradient that ``backward`` leaves."""

    def __init__(
        self, policy: Trainable, settings: Settings, backward: Callable[[Any], dict[str, float]]
    ) -> None:
        super().__init__(policy, settings)
        self._backward = backward

    def update(self, batch: Any) -> dict[str, Any]:
        rate = self.start_step()
        with self.clock("backward"), self.auditing():
            metrics = self.new_gradients(lambda: self._backward(batch))
        with self.clock("optimizer"):
            norm = self.apply_gradients()
        self.finish_step()
        return metrics | {"lr": rate, "grad_norm": norm}


class DataTrainer(PolicyLoop, ABC):
    """Trains on shuffled batches of ``data``, and measures the model on ``eval_data``.

    Every row is loaded and encoded first, so one that cannot be trained is refused before step 1.
    """

    source: Batches
    model_kind: ClassVar[type] = Scorer

    def __init__(
        self,
        policy: TransformersWrapper,
        load: Callable[[Source], Sequence[Any]],
        data: Source,
        eval_data: Source | None = None,
        *,
        batch_size: int = 8,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        callbacks: Sequence[Callable[[Run], Any]] = (),
        **settings: Any,
    ) -> None:
        if not isinstance(policy, self.model_kind):
            kind = "TransformersWrapper" if self.model_kind is Scorer else self.model_kind.__name__
            raise TypeError(f"Train a wb.{kind}.from_pretrained(name), not {policy!r:.80}.")
        if foreign := [name for name in settings if name not in SHARED_SETTINGS]:
            raise TypeError(
                f"{type(self).__name__} has no setting {foreign[0]!r}"
                + ", which is GRPO's" * (foreign[0] in GRPO_SETTINGS)
                + f". Its settings are {', '.join(SHARED_SETTINGS)}."
            )
        chosen, batch_size = Settings(**settings), as_count(batch_size, "batch_size")
        if (chosen.eval_every or chosen.keep_best) and eval_data is None:
            raise ValueError(
                "eval_every and keep_best need held-out data: pass eval_rows, eval_pairs or --eval."
            )
        if getattr(policy, "input_mode", None) == "text":
            raise ValueError(
                "This data is trained through the chat template, which input_mode='text' would "
                "bypass in sampling. Leave it out, and give a base model's tokenizer a template."
            )
        rows = load(data)
        self.source = Batches(self.encode(policy, rows), batch_size, chosen.seed)
        try:
            eval_rows = () if eval_data is None else load(eval_data)
            held_out = self.encode(policy, eval_rows)
        except ValueError as error:
            raise ValueError(f"In the held-out data: {error}") from None
        self._digests = {"data_digest": rows_digest(rows), "eval_digest": rows_digest(eval_rows)}
        evaluate = torch.no_grad()(lambda: self.measure(held_out)) if held_out else None
        super().__init__(
            policy,
            self.source,
            lambda: self.make_algorithm(policy, chosen),
            out,
            resume,
            callbacks,
            evaluate,
        )

    @abstractmethod
    def encode(self, policy: TransformersWrapper, rows: Sequence[Any]) -> Sequence[Any]:
        """Each row as ``backward`` and ``measure`` take it."""

    @abstractmethod
    def backward(self, batch: Sequence[Any]) -> dict[str, float]:
        """Add the gradient of a batch's loss to the policy's. Returns ``loss`` and any others."""

    @abstractmethod
    def measure(self, held_out: Sequence[Any]) -> dict[str, Any]:
        """The held-out figures, of which the first is the one to follow."""

    def make_algorithm(self, policy: TransformersWrapper, settings: Settings) -> Descent:
        """Called once the policy is sharded, which is when a reference can be made."""
        return Descent(policy, settings, self.backward)

    def describe(self) -> dict[str, Any]:
        config = {k: v for k, v in super().describe().items() if k not in GRPO_SETTINGS}
        return config | {"batch_size": self.source.batch_size, "rows": len(self.source.rows)}

    def identify(self) -> dict[str, Any]:
        return super().identify() | self._digests
