"""``GRPOTrainer``: rollouts and GRPO, put together on the loop."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from operator import attrgetter
from typing import Any

import torch

from workbench.chat.interfaces import Generator, Trainable
from workbench.chat.policy import ChatPolicy
from workbench.distributed.ranks import on_first_rank
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import ChatEnv, chat_env
from workbench.objectives.grpo import GRPOLoss
from workbench.objectives.presets import Objective
from workbench.runs import folder, provenance
from workbench.runs.run import Run
from workbench.training.evaluation import evaluate
from workbench.training.grpo import GRPO
from workbench.training.loggers import Warnings
from workbench.training.loop import Loop
from workbench.training.rollouts import Rollouts
from workbench.training.settings import Settings
from workbench.wrappers.check import check_vocabulary
from workbench.wrappers.sharded import shard
from workbench.wrappers.transformers import TransformersWrapper

logger = logging.getLogger("workbench")


def _held_by(part: str, name: str) -> Any:
    """An attribute of the trainer that is its source's or its algorithm's."""

    def assign(trainer: Loop, value: Any) -> None:
        setattr(vars(trainer)[part], name, value)

    return property(attrgetter(f"{part}.{name}"), assign)


class GRPOTrainer(Loop):
    """Trains a policy on a ``ChatEnv`` with rewards.

    Under ``torchrun`` it shards the policy over the ranks; see docs/sharding.md.

    Args:
        policy: A ``TransformersWrapper``.
        env: A ``ChatEnv`` with a ``Reward`` appended.
        objective: An ``Objective``, or the name of a preset.
        out: A folder for the run: metrics, episodes, checkpoints and the model. Without one, the
            run is kept in memory and nothing is written.
        resume: Continue the run in ``out``. Pass the model that it started with.
        eval_prompts: Held-out rows, for the accuracy before and after.
        callbacks: Functions of the ``Run``, called after each step.
        sampler: A second policy, or any ``Generator``, that does the sampling. If it is a
            ``WeightReceiver``, it gets the policy's weights after each step.
        **settings: The fields of ``wb.Settings``, such as ``lr``, ``kl`` and ``seed``.
    """

    source: Rollouts
    algorithm: GRPO
    _between_steps: ExitStack | None = None
    env, sampler = (_held_by("source", name) for name in ("env", "sampler"))
    policy, settings, loss, objective, lr, optimizer, reference, buffer = (
        _held_by("algorithm", name)
        for name in "policy settings loss objective lr optimizer reference buffer".split()  # noqa: SIM905
    )

    def __init__(
        self,
        policy: TransformersWrapper,
        env: EnvBase,
        objective: Objective | str = "grpo",
        *,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        eval_prompts: Sequence[Any] | None = None,
        callbacks: Sequence[Callable[[Run], Any]] = (),
        sampler: Generator | None = None,
        **settings: Any,
    ) -> None:
        chosen, sampler = Settings(**settings), policy if sampler is None else sampler
        precisions = provenance.precision(policy), str(getattr(sampler, "dtype", ""))
        if chosen.importance_cap is None and any(name.endswith("16") for name in precisions):
            # In 16 bits, rounding makes the sampler differ, and the ratio would be clipped for it.
            chosen = replace(chosen, importance_cap=2.0)
        if chosen.eval_every and eval_prompts is None:
            raise ValueError("eval_every needs held-out prompts: pass eval_prompts, or --eval.")
        loss = GRPOLoss(
            policy,
            objective,
            kl=chosen.kl,
            kl_estimator=chosen.kl_estimator,
            entropy=chosen.entropy,
            importance_cap=chosen.importance_cap,
        )
        _check_policy(policy)
        _check_sampler(sampler, policy)
        _check_env(env, chosen)
        source = self.make_source(env, policy, sampler, chosen.seed, loss.objective.resample)
        with source.acting() as actor:
            env.bind(actor)
        if out is not None:
            on_first_rank(folder.claim, out, resume)
        shard(policy)
        algorithm = GRPO(loss, chosen, source)
        name = objective if isinstance(objective, str) else "custom"
        config = asdict(chosen) | {"lr": algorithm.lr, "objective": name}
        config |= loss.objective.describe() | provenance.of_policy(policy, out is not None)
        config |= {"max_new_tokens": source.max_new_tokens, "sampler": type(sampler).__name__}
        config |= provenance.of_env(env, eval_prompts, out is not None)
        self.eval_prompts, self._warnings = eval_prompts, Warnings()
        super().__init__(
            source,
            algorithm,
            out,
            resume,
            chosen.checkpoint_every,
            [self._warnings, *callbacks],
            config=config,
            evaluate=self._accuracy,
            eval_every=chosen.eval_every,
            save_model=lambda path: self.policy.save(path),
            keep_batches=True,
            clock=algorithm.clock,
        )
        source.sync()

    def make_source(
        self,
        env: EnvBase,
        policy: TransformersWrapper,
        sampler: Generator,
        seed: int,
        resample: int,
    ) -> Rollouts:
        """Where the episodes come from. A subclass may get them elsewhere."""
        return Rollouts(env, policy, sampler, seed, resample)

    def step(self) -> dict[str, Any]:
        """Sample, score and update once. Returns the step's metrics."""
        if self._between_steps is None:  # One step's memory serves the next, until train ends.
            self._between_steps = ExitStack()
            self._between_steps.enter_context(self.policy.reusing_activations())
            self._between_steps.callback(self.optimizer.zero_grad)
        return super().step()

    def train(self, steps: int, progress: bool = True) -> Run:
        try:
            run = super().train(steps, progress)
        finally:
            held, self._between_steps = self._between_steps, None
            if held is not None:
                held.close()
        on_first_rank(self._warnings, run)  # The last evaluation may show a fault.
        return run

    def _accuracy(self) -> dict[str, Any] | None:
        if self.eval_prompts is None:
            return None
        self.source.sync()
        asked, first = (self.sampler, self.env, self.eval_prompts), not self.run.metrics
        return evaluate(*asked, like=self.policy, warn=first).summary()


def _check_policy(policy: TransformersWrapper) -> None:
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


def _check_sampler(sampler: Generator, policy: Trainable) -> None:
    # A plain generator has no settings of its own, and is given the policy's.
    own = sampler if isinstance(sampler, ChatPolicy) else policy
    if not policy.temperature or policy.temperature != own.temperature:
        raise ValueError(
            "Training needs one temperature above 0, so that a group's samples differ, but the "
            f"policy has {policy.temperature} and the sampler {own.temperature}."
        )
    if provenance.format_digest(own.format) != provenance.format_digest(policy.format):
        raise ValueError(
            "The sampler has another chat template, template_args, inline_tools or stop ids than "
            "the policy. Give both the same."
        )


def _check_env(env: EnvBase, settings: Settings) -> None:
    base = chat_env(env)
    if base.group_size < 2:
        raise ValueError(
            "A group of one has nothing to be compared with. Use group_size=2 or more."
        )
    if type(env) is ChatEnv:  # A subclass may give rewards itself.
        raise ValueError("This env gives no reward. Use env.append_transform(wb.Reward(function)).")
    if (groups := base.prompts_per_batch * (settings.max_age + 1)) % settings.minibatches:
        raise ValueError(
            f"{groups} groups a step do not divide into {settings.minibatches} minibatches. "
            "Change the number of prompts or of minibatches."
        )
