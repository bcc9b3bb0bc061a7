"""What every algorithm that trains a language model shares: its optimiser and its state."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from workbench.chat.interfaces import Scorer, Trainable
from workbench.distributed import ranks
from workbench.runs.metrics import Clock
from workbench.training.settings import Settings

T = TypeVar("T")


class Learner(ABC):
    """AdamW on a policy, with a schedule and clipping. A subclass gives ``update``.

    Attributes:
        reference: A frozen copy of the starting model, if the algorithm needs one.
        steps: The steps that are done, from which the schedule follows.
        in_mid_update: Whether the step under way has changed something that a checkpoint holds.
    """

    def __init__(self, policy: Trainable, settings: Settings) -> None:
        self.policy, self.settings = policy, settings
        adapters = any("lora_" in n and w.requires_grad for n, w in policy.model.named_parameters())
        self.lr = settings.lr if settings.lr is not None else 1e-4 if adapters else 5e-6
        self.optimizer = torch.optim.AdamW(policy.parameters(), self.lr, weight_decay=0, fused=True)
        self.reference: Scorer | None = None
        self.clock = Clock(policy.device)
        self.steps, self.in_mid_update = 0, False

    @abstractmethod
    def update(self, batch: Any) -> dict[str, Any]:
        """Call ``start_step``, ``apply_gradients`` for each update, and ``finish_step``."""

    def start_step(self) -> float:
        """Set the step's learning rate, and return it."""
        rate = self.lr * self.settings.lr_factor(self.steps + 1)
        self.optimizer.param_groups[0]["lr"] = rate
        return rate

    def new_gradients(self, backward: Callable[[], T]) -> T:
        """Replace the gradients with ``backward``'s, which is repeated if memory runs out."""

        def attempt() -> T:
            self.optimizer.zero_grad(set_to_none=False)  # New memory costs page faults.
            return backward()

        retrying = getattr(self.policy, "within_memory", None)  # A user's policy may have none.
        return attempt() if retrying is None else retrying(attempt)

    def auditing(self, wanted: bool = True) -> AbstractContextManager[list[float]]:
        """A block around a backward pass, which yields its gaps from the model's own forward."""
        audit = getattr(self.policy, "auditing", None)  # A policy of the user's own may have none.
        if not (wanted and audit):
            return nullcontext([])
        # A whole row shows faults that begin late in it, but would cost too much in every step.
        return audit() if self.steps % 100 else audit(sys.maxsize)

    def apply_gradients(self) -> float:
        """Clip the policy's gradient and take an optimiser step. Returns the gradient's length."""
        weights = self.policy.parameters()
        stepped = self._stepped()
        if not stepped.issuperset(weights):
            raise ValueError(
                "The model has trainable weights that it lacked when the trainer was made, so the "
                "optimiser would not update them. Make a new trainer after changing the model."
            )
        for weight in stepped.difference(weights):
            weight.grad = None  # It has been frozen, and Adam's momentum would go on moving it.
        # An unused weight gets a gradient too, or Adam would treat it differently after a resume.
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        length = torch.nn.utils.clip_grad_norm_(weights, self.settings.max_grad_norm)
        if not math.isfinite(norm := float(ranks.whole(length))):
            raise ranks.shared(
                FloatingPointError(
                    f"The gradient of step {self.steps + 1} is not finite, so it was not applied. "
                    "Lower the learning rate, and check any objective of your own."
                )
            )
        self.in_mid_update = True
        self.optimizer.step()
        return norm

    def finish_step(self) -> None:
        self.steps += 1
        self.policy.version += 1
        self.in_mid_update = False

    def trained_weights(self) -> dict[str, torch.nn.Parameter]:
        """The weights that are being trained, or were until they were frozen."""
        weights, stepped = self.policy.model.named_parameters(), self._stepped()
        return {name: w for name, w in weights if w.requires_grad or w in stepped}

    def state_dict(self) -> dict[str, Any]:
        return {
            "weight": self.trained_weights(),
            "optimizer": self.optimizer,
            "steps": self.steps,
            "policy_version": self.policy.version,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["weight"].keys() != self.trained_weights().keys():
            raise ValueError("The checkpoint trains other weights than this policy does.")
        self.steps, self.policy.version = state["steps"], state["policy_version"]

    def _stepped(self) -> set[torch.nn.Parameter]:
        return {weight for group in self.optimizer.param_groups for weight in group["params"]}
