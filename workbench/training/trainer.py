"""The GRPO training loop."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from tensordict import TensorDict
from tqdm.auto import tqdm

from workbench._base.interrupts import uninterrupted
from workbench.buffers.groups import GroupSampler
from workbench.buffers.ragged_storage import RaggedTokenStorage
from workbench.buffers.replay_buffer import ReplayBuffer
from workbench.chat.ragged import values
from workbench.chat.rollouts import episodes
from workbench.distributed import ranks
from workbench.distributed.ranks import on_first_rank
from workbench.objectives.advantages import group_advantages
from workbench.objectives.grpo import GRPOLoss, score
from workbench.objectives.presets import Objective
from workbench.runs import metrics, provenance
from workbench.runs.run import Run
from workbench.training.evaluation import evaluate
from workbench.training.keeper import Keeper
from workbench.training.loggers import Warnings
from workbench.training.settings import Settings
from workbench.wrappers.check import check_vocabulary

logger = logging.getLogger("workbench")

_NOT_TRAINED = ("row", "history", "text", "offsets")


class GRPOTrainer:
    """Trains a policy on a ``ChatEnv`` with rewards. ``step`` is the whole algorithm.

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
        sampler: A second policy that does the sampling, and is synced after each step.
        **settings: The fields of ``wb.Settings``, such as ``lr``, ``kl`` and ``seed``.
    """

    def __init__(
        self,
        policy: Any,
        env: Any,
        objective: Objective | str = "grpo",
        *,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        eval_prompts: Sequence[Any] | None = None,
        callbacks: Sequence[Callable[[Run], Any]] = (),
        sampler: Any = None,
        **settings: Any,
    ) -> None:
        chosen = Settings(**settings)
        precisions = provenance.precision(policy), str(getattr(sampler, "dtype", ""))
        if chosen.importance_cap is None and any(name.endswith("16") for name in precisions):
            chosen = replace(chosen, importance_cap=2.0)  # Or rounding alone would get clipped.
        if chosen.eval_every and eval_prompts is None:
            raise ValueError("eval_every needs held-out prompts: pass eval_prompts, or --eval.")
        self.settings = chosen
        self.policy, self.env, self.eval_prompts = policy, env, eval_prompts
        self.sampler = policy if sampler is None else sampler
        self.callbacks: list[Callable[[Run], Any]] = [Warnings(), *callbacks]
        self.loss = GRPOLoss(
            policy,
            objective,
            kl=chosen.kl,
            kl_estimator=chosen.kl_estimator,
            entropy=chosen.entropy,
            importance_cap=chosen.importance_cap,
        )
        self.objective = self.loss.objective
        _check(policy, self.sampler, env, chosen)
        if resume and out is None:
            raise ValueError("resume=True needs out=, the folder of the run to continue.")
        folder = None if out is None else on_first_rank(provenance.claim, out, resume)
        if ranks.count() > 1:
            from workbench.wrappers.sharded import shard

            shard(policy)

        adapters = all("lora_" in n for n, w in policy.model.named_parameters() if w.requires_grad)
        self.lr = chosen.lr if chosen.lr is not None else 1e-4 if adapters else 5e-6
        self.optimizer = torch.optim.AdamW(policy.parameters(), self.lr, weight_decay=0, fused=True)
        self.reference = policy.reference() if chosen.kl else None
        self.sampler.generator = torch.Generator().manual_seed(chosen.seed)
        self.buffer = self._make_buffer()
        name = objective if isinstance(objective, str) else "custom"
        config = asdict(chosen) | {"lr": self.lr, "objective": name} | self.objective.describe()
        config |= provenance.describe(policy, self.sampler, env, eval_prompts, folder is not None)
        self._keeper = Keeper(Run(config, folder), self, resume)
        self.run = self._keeper.run
        self._stale = False  # Whether the last sync failed.
        self._sync()

    def step(self) -> dict[str, Any]:
        """Sample, score and update once. Returns the step's metrics."""
        number, clock = len(self.run.metrics) + 1, metrics.Clock(self.policy.device)
        self._keeper.begin_step()
        with clock("sample"):
            sampled = self._sample()
        if self.reference is not None:
            with clock("reference"):
                score(sampled, self.reference, "ref_log_probs", self.policy.temperature)
        row = {"step": number, **self._describe(sampled)}
        batch = self._with_advantages(sampled)
        self.optimizer.param_groups[0]["lr"] = row["lr"] = self.lr * self.settings.lr_factor(number)

        with uninterrupted("Stopping after this step. Interrupt again to force."):
            updates: list[dict[str, float]] = []
            for minibatch in self._minibatches(batch):
                with clock("backward"):
                    self.optimizer.zero_grad(set_to_none=False)  # New memory costs page faults.
                    update = self.loss.backward(minibatch)
                    if not updates and "logprob_gap" not in update:  # No new episode was run.
                        update["logprob_gap"] = self._logprob_gap(sampled)
                with clock("optimizer"):
                    update["grad_norm"] = self._update() if update["rows"] else 0.0
                updates.append(update)
            self._keeper.changing()
            self.policy.version += 1
            try:
                self._sync()
            finally:  # The step is whole, even if the sampler is lost.
                row |= metrics.of_updates(updates) | clock.read()
                self._keeper.end_step(row, sampled)
        return row

    def train(self, steps: int, progress: bool = True) -> Run:
        """Train until the run has ``steps`` steps in all, and return it.

        On an interrupt or an error, the run's folder keeps the metrics, the model and a checkpoint
        of the last whole step, and ``trainer.run`` has the run so far.
        """
        run, every = self.run, self.settings.eval_every
        if steps < max(len(run.metrics), 1):
            raise ValueError(
                f"steps is the run's total, so it must be at least {max(len(run.metrics), 1)}, "
                f"not {steps}."
            )
        run.config["steps"] = steps
        quiet = not progress or ranks.rank() > 0
        bar = tqdm(total=steps, initial=len(run.metrics), unit="step", disable=quiet)
        with self._keeper.training(), bar:
            if not run.metrics:
                bar.set_postfix_str("evaluating" if self.eval_prompts else "")
                run.summary["before"] = self._evaluate()
                on_first_rank(run.write)
                bar.unpause()
            while len(run.metrics) < steps:
                row = self.step()
                if self.eval_prompts and every and row["step"] % every == 0:
                    row["accuracy"] = self._evaluate()["accuracy"]
                    on_first_rank(run.write)
                if row["step"] % self.settings.checkpoint_every == 0:
                    self._keeper.checkpoint()
                bar.set_postfix(reward=row["reward"], refresh=False)
                bar.update()
                on_first_rank(self._call_back)
            run.summary["after"] = self._evaluate()
            on_first_rank(self.callbacks[0], run)
        return run

    def _sample(self) -> TensorDict:
        """The step's episodes. Rank 0 runs the env, and the others get what training needs."""
        own: list[TensorDict] = []

        def collect() -> TensorDict:
            own.append(self._collect())
            return own[0].exclude(*_NOT_TRAINED)

        if self._stale:
            self._sync()
        sent = on_first_rank(collect)
        return own[0] if own else sent

    def _collect(self) -> TensorDict:
        batch = self._rollout()
        wanted = len(batch)
        for _ in range(self.objective.resample):
            if metrics.has_spread(batch).sum() < wanted:
                batch = torch.cat([batch, self._rollout()])
        return batch

    def _rollout(self) -> TensorDict:
        return episodes(self.env.rollout(policy=self.sampler))

    def _describe(self, sampled: TensorDict) -> dict[str, Any]:
        return metrics.of_episodes(sampled)

    def _logprob_gap(self, sampled: TensorDict) -> float:
        return metrics.logprob_gap(sampled[:1], self.policy)

    def _with_advantages(self, sampled: TensorDict) -> TensorDict:
        """Write each episode's advantage, and return the episodes to train on."""
        rewards, objective = sampled["reward"], self.objective
        if objective.overlong:
            lengths = torch.stack([mask.sum() for mask in values(sampled, ("masks", "full"))])
            limit = self.sampler.max_new_tokens
            rewards = rewards + objective.overlong_penalty(lengths / sampled["turns"], limit)
        kept = torch.ones_like(rewards, dtype=torch.bool)
        if objective.resample:
            kept = metrics.has_spread(sampled)
            kept &= kept.cumsum(0) <= self.env.prompts_per_batch * self.env.group_size
        advantages = group_advantages(rewards, objective.advantage, group=sampled["group"])
        sampled["advantage"] = advantages * kept
        return sampled if kept.all() or not kept.any() else sampled[kept.nonzero()[:, 0]]

    def _minibatches(self, batch: TensorDict) -> Iterator[TensorDict]:
        if self.buffer is None:
            yield batch
            return
        if self.settings.importance_cap is not None:
            score(batch, self.policy, "old_log_probs")
        self._keeper.changing()
        self.buffer.extend(batch.exclude(*_NOT_TRAINED))
        self.buffer.sampler.policy_version = self.policy.version  # type: ignore[attr-defined]
        for _ in range(self.settings.passes):
            yield from self.buffer

    def _update(self) -> float:
        weights = self.policy.parameters()
        # An unused weight gets a gradient too, or Adam would treat it differently after a resume.
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        length = torch.nn.utils.clip_grad_norm_(weights, self.settings.max_grad_norm)
        if not math.isfinite(norm := float(ranks.whole(length))):
            raise ranks.shared(
                FloatingPointError(
                    f"The gradient of step {len(self.run.metrics) + 1} is not finite, so it was "
                    "not applied. Lower the learning rate, and check any objective of your own."
                )
            )
        self._keeper.changing()
        self.optimizer.step()
        return norm

    def _sync(self) -> None:
        if self.sampler is not self.policy:
            self._stale = True
            on_first_rank(self.sampler.sync, self.policy)
            self._stale = False

    def _call_back(self) -> None:
        for callback in self.callbacks:
            callback(self.run)

    def _evaluate(self) -> Any:
        if self.eval_prompts is None:
            return None
        if self._stale:
            self._sync()
        asked, first = (self.sampler, self.env, self.eval_prompts), not self.run.metrics
        return on_first_rank(lambda: evaluate(*asked, warn=first).summary())

    def _make_buffer(self) -> ReplayBuffer | None:
        chosen = self.settings
        if (chosen.passes, chosen.minibatches, chosen.max_age) == (1, 1, 0):
            return None
        groups, size = self.env.prompts_per_batch * (chosen.max_age + 1), self.env.group_size
        return ReplayBuffer(
            RaggedTokenStorage(groups * size),
            GroupSampler(chosen.max_age),
            batch_size=groups // chosen.minibatches * size,
            seed=chosen.seed,
        )


def _check(policy: Any, sampler: Any, env: Any, settings: Settings) -> None:
    """Refuse what could not learn, before any time is spent on it."""
    if not policy.parameters():
        raise ValueError(
            "No weight of this policy requires a gradient. Unfreeze some, or use lora=."
        )
    if not policy.temperature or policy.temperature != sampler.temperature:
        raise ValueError(
            "Training needs one temperature above 0, so that a group's samples differ, but the "
            f"policy has {policy.temperature} and the sampler {sampler.temperature}."
        )
    format = getattr(sampler, "format", policy.format)
    if provenance.format_digest(format) != provenance.format_digest(policy.format):
        raise ValueError(
            "The sampler has another chat template, template_args, inline_tools or stop ids than "
            "the policy. Give both the same."
        )
    if not hasattr(env, "group_size"):
        raise TypeError(f"GRPOTrainer needs a ChatEnv, not {env!r}.")
    if env.group_size < 2:
        raise ValueError(
            "A group of one has nothing to be compared with. Use group_size=2 or more."
        )
    if not hasattr(env, "transforms") and type(env).__name__ == "ChatEnv":
        raise ValueError("This env gives no reward. Use env.append_transform(wb.Reward(function)).")
    if (groups := env.prompts_per_batch * (settings.max_age + 1)) % settings.minibatches:
        raise ValueError(
            f"{groups} groups a step do not divide into {settings.minibatches} minibatches. "
            "Change the number of prompts or of minibatches."
        )
    if torch.float16 in {policy.autocast, *(weight.dtype for weight in policy.parameters())}:
        raise ValueError("Gradients underflow in float16. Train in float32 or with bfloat16.")
    if any(weight.dtype == torch.bfloat16 for weight in policy.parameters()):
        logger.warning("16-bit weights round small updates away. Train in float32, with autocast.")
    if (vocabulary := check_vocabulary(policy)).status == "fail":
        raise ValueError(f"The tokenizer does not fit the model: {vocabulary.detail}")
    env.bind(sampler)
