"""What every trainer of a language model adds to the loop: checks, sharding and a record."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from numbers import Real
from operator import attrgetter
from typing import Any

import torch

from workbench.distributed.ranks import on_first_rank, whole
from workbench.runs import folder, provenance
from workbench.runs.run import Run
from workbench.training.learner import Learner
from workbench.training.loggers import Warnings
from workbench.training.loop import Loop
from workbench.training.settings import Settings
from workbench.wrappers.check import check_vocabulary
from workbench.wrappers.memory import refuse_training
from workbench.wrappers.sharded import shard
from workbench.wrappers.transformers import TransformersWrapper

logger = logging.getLogger("workbench")

# The settings that a trainer reads at each step. It is built from the others.
_REPLACEABLE = (
    *("lr", "warmup", "schedule", "decay_steps", "max_grad_norm", "entropy_steps", "eval_every"),
    *("checkpoint_every", "keep_checkpoints", "keep_best"),
)


def held_by(part: str, *names: str) -> list[Any]:
    """Attributes of a trainer that are those of its ``source`` or its ``algorithm``."""

    def forward(name: str) -> property:
        def assign(trainer: Loop, value: Any) -> None:
            setattr(vars(trainer)[part], name, value)

        return property(attrgetter(f"{part}.{name}"), assign)

    return [forward(name) for name in names]


class PolicyLoop(Loop):
    """The loop around a ``Learner``. A trainer subclasses it, and adds to ``describe``.

    ``make_algorithm`` is called once the policy has been checked and sharded. The other arguments
    are those of ``Loop``, whose remaining options come from the learner's settings.
    """

    algorithm: Learner
    policy, lr, optimizer = held_by("algorithm", "policy", "lr", "optimizer")
    (reference,) = held_by("algorithm", "reference")
    _between_steps: ExitStack | None = None

    def __init__(
        self,
        policy: TransformersWrapper,
        source: Callable[[int], Any],
        make_algorithm: Callable[[], Learner],
        out: str | os.PathLike[str] | None,
        resume: bool,
        callbacks: Sequence[Callable[[Run], Any]],
        evaluate: Callable[[], Mapping[str, Any] | None] | None = None,
        keep_batches: bool = False,
    ) -> None:
        _check(policy)
        if out is not None:
            again = ", after loading the model again as it was at the start" * bool(policy.version)
            on_first_rank(folder.claim, out, resume, again)
        shard(policy)
        if isinstance(policy, TransformersWrapper):  # A reference alone might be too much.
            refuse_training(policy.plan_memory(), policy.model)
        self.source, self.algorithm, self._warnings = source, make_algorithm(), Warnings()
        if isinstance(policy, TransformersWrapper):  # Now that any reference has taken its share.
            refuse_training(plan := policy.plan_memory(), policy.model)
            if plan.is_cramped:
                logger.warning(f"Memory is short, so steps will be slow. {plan}")
        start = {} if out is None else provenance.of_start(policy)
        super().__init__(
            source,
            self.algorithm,
            out,
            resume,
            self.settings.checkpoint_every,
            [self._warnings, *callbacks],
            config=lambda: self.describe() | start | self.identify(),
            evaluate=evaluate,
            eval_every=self.settings.eval_every,
            save_model=lambda path: self.policy.save(path),
            keep_checkpoints=self.settings.keep_checkpoints,
            keep_best=self.settings.keep_best,
            keep_batches=keep_batches,
            clock=self.algorithm.clock,
        )
        if policy.version and not self.run.metrics:
            logger.warning(
                f"A new run begins from a policy that has been trained for {policy.version} steps. "
                "To continue the earlier run, give it out= and resume=True, or call train again on "
                "its trainer. To start afresh, load the model again."
            )

    @property
    def settings(self) -> Settings:
        """How to train. Assign other settings between steps, made with ``dataclasses.replace``."""
        return self.algorithm.settings

    @settings.setter
    def settings(self, new: Settings) -> None:
        old, loss = self.settings, getattr(self, "loss", None)
        read = {*_REPLACEABLE, *["entropy"] * bool(new.entropy_steps)}
        read |= {"passes"} if getattr(self, "buffer", None) is not None else set()
        for name, value in asdict(new).items():
            before = getattr(old, name)
            if name not in read and value not in (before, getattr(loss, name, before)):
                raise ValueError(
                    f"This trainer was built for {name}={before}, so {name}={value} would have no "
                    "effect. Make a new trainer with that setting."
                )
        self.algorithm.settings = new
        if new.lr is not None and new.lr != old.lr:
            self.lr = new.lr
        self.eval_every, self.checkpoint_every = new.eval_every, new.checkpoint_every
        if self._folder:
            self._folder.keep, self._folder.keep_best = new.keep_checkpoints, new.keep_best

    def describe(self) -> dict[str, Any]:
        """The settings as they are now, for ``run.config``."""
        return asdict(self.settings) | {"lr": self.lr} | provenance.of_policy(self.policy)

    def identify(self) -> dict[str, Any]:
        """What else a resumed run must have in common with this one: digests, and ``details``."""
        details = provenance.details_of_policy(self.policy)
        details["optimizer"] = type(self.optimizer).__name__
        details["has_reference"] = self.reference is not None
        return {"template_digest": provenance.format_digest(self.policy.format), "details": details}

    def step(self) -> dict[str, Any]:
        """Take one step, and return its metrics."""
        if self._between_steps is None:  # One step's memory serves the next, until train ends.
            self._between_steps = ExitStack()
            self._between_steps.enter_context(self.policy.reusing_activations())
            self._between_steps.callback(self.optimizer.zero_grad)
        return super().step()

    def train(self, steps: int, progress: bool = True) -> Run:
        last = self.settings.decay_steps or 0
        if self.settings.schedule != "constant" and isinstance(steps, Real) and steps > last:
            logger.warning(
                f"The learning rate is 0 after decay_steps={last}, so steps {last + 1} to {steps} "
                "change nothing. Start a new run with a larger decay_steps (--decay-steps)."
            )
        if isinstance(steps, Real) and steps > len(self.run.metrics):
            self._warn_of_rounding(steps * self.settings.minibatches * self.settings.passes)
        try:
            run = super().train(steps, progress)
        finally:
            held, self._between_steps = self._between_steps, None
            if held is not None:
                held.close()
        on_first_rank(self._warnings, run)  # The last evaluation may show a fault.
        return run

    def _warn_of_rounding(self, updates: float) -> None:
        """Weights that were published in bfloat16 round back to their start until they move far."""
        engine = getattr(getattr(self, "sampler", None), "dtype", "")
        matrices = [weight for weight in self.policy.parameters() if weight.dim() == 2]
        if "bfloat16" not in f"{provenance.precision(self.policy)} {engine}" or not matrices:
            return
        sample = whole(matrices[len(matrices) // 2]).detach().flatten()[::61].float().cpu()
        # Each update moves a weight by about the learning rate, in a mostly random direction.
        moved, needed = self.lr * updates**0.5, float(sample.abs().median()) / 512
        if moved < needed and sample.equal(sample.bfloat16().float()):
            logger.warning(
                f"bfloat16 will hide most of what this run learns: a weight will move by about "
                f"{moved:.0e}, and a change below {needed:.0e} is rounded away. Load the policy "
                "with dtype='float32' (--dtype float32), and give any vLLM engine that dtype too. "
                "A larger lr, more steps or lora= also help."
            )


def _check(policy: TransformersWrapper) -> None:
    """Refuse a policy that could not learn, before any time is spent on it."""
    if not policy.parameters():
        raise ValueError(
            "No weight of this policy requires a gradient. Unfreeze some, or use lora=."
        )
    if torch.float16 in {policy.autocast, *(weight.dtype for weight in policy.parameters())}:
        raise ValueError("Gradients underflow in float16. Train in float32 or with bfloat16.")
    if any(weight.dtype == torch.bfloat16 for weight in policy.parameters()):
        logger.warning("16-bit weights round small updates away. Train in float32, with autocast.")
    if (vocabulary := check_vocabulary(policy)).status == "fail":
        raise ValueError(f"The tokenizer does not fit the model: {vocabulary.detail}")
