"""The trainer's settings."""

import math
from dataclasses import dataclass
from typing import Literal

from workbench._base.arguments import MAX_SEED, as_count


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to train. ``GRPOTrainer`` takes each as a keyword, and ``workbench train`` as a flag."""

    lr: float | None = None
    """AdamW's learning rate. By default 5e-6, or 1e-4 for LoRA."""
    warmup: int = 8
    """Steps over which the learning rate rises."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """What the learning rate does after the warm-up."""
    decay_steps: int | None = None
    """The last step of a linear or cosine schedule."""
    max_grad_norm: float = 1.0
    """A longer gradient is scaled down to this length."""
    kl: float = 0.0
    """The weight of the KL divergence to the starting model, in the loss."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """How that divergence is estimated."""
    entropy: float = 0.0
    """The weight of the entropy bonus."""
    entropy_steps: int | None = None
    """The step by which the entropy bonus has fallen to 0, in a straight line."""
    importance_cap: float | None = None
    """Correct for a sampler that differs from the trainer, with weights cut off here.
    By default 2 in 16-bit arithmetic, whose rounding is such a difference."""
    passes: int = 1
    """Times that each step goes through its episodes."""
    minibatches: int = 1
    """Updates in each pass. A minibatch holds whole groups."""
    max_age: int = 0
    """Train again on the episodes of this many earlier steps."""
    seed: int = 0
    """Seeds sampling and the order of minibatches."""
    eval_every: int | None = None
    """Steps between evaluations. There is always one before and one after."""
    checkpoint_every: int = 25
    """Steps between checkpoints. There is always one at the end and on an interrupt."""
    keep_checkpoints: int | None = None
    """Keep this many of the latest checkpoints, each with its model. By default one."""
    keep_best: bool = False
    """Also keep the checkpoint with the best held-out result."""

    def __post_init__(self) -> None:
        counts = {"passes": 1, "minibatches": 1, "checkpoint_every": 1, "warmup": 0, "max_age": 0}
        counts |= {
            name: 1
            for name in ("eval_every", "decay_steps", "entropy_steps", "keep_checkpoints")
            if getattr(self, name) is not None
        }
        for name, least in (counts | {"seed": 0}).items():
            most = MAX_SEED if name == "seed" else None
            object.__setattr__(self, name, as_count(getattr(self, name), name, least, most))
        for name in ("lr", "kl", "entropy"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be 0 or more, not {value}.")
        if not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be more than 0, not {self.max_grad_norm}.")
        if self.schedule not in ("constant", "linear", "cosine"):
            raise ValueError(f"schedule must be constant, linear or cosine, not {self.schedule!r}.")
        if self.schedule != "constant" and (self.decay_steps or 0) <= self.warmup:
            raise ValueError(
                f"A {self.schedule} schedule needs decay_steps, its last step, "
                f"past the {self.warmup} steps of warm-up."
            )

    def lr_factor(self, step: int) -> float:
        """The share of ``lr`` that is used at ``step``, counted from 1."""
        if step <= self.warmup:
            return step / self.warmup
        if self.schedule == "constant" or self.decay_steps is None:
            return 1.0
        done = min(1.0, (step - 1 - self.warmup) / (self.decay_steps - self.warmup))
        return 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2

    def entropy_at(self, step: int) -> float:
        """The weight of the entropy bonus at ``step``, counted from 1."""
        return self.entropy * max(0.0, 1 - step / (self.entropy_steps or math.inf))
