"""GRPO as an algorithm: from a step's scored episodes to new weights."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict

from workbench.buffers.groups import GroupSampler
from workbench.buffers.ragged_storage import RaggedTokenStorage
from workbench.buffers.replay_buffer import ReplayBuffer
from workbench.chat.ragged import column, values
from workbench.distributed.ranks import on_first_rank
from workbench.objectives.advantages import group_advantages
from workbench.objectives.credit import Credit, by_tree, by_turn, checked
from workbench.objectives.grpo import GRPOLoss, score
from workbench.runs import metrics
from workbench.training.learner import Learner
from workbench.training.rollouts import NOT_TRAINED, Rollouts
from workbench.training.settings import Settings

# With "episode", the objective's own estimator gives one advantage for each episode.
CREDITS: dict[str, Credit | None] = {"episode": None, "turn": by_turn, "tree": by_tree}


class GRPO(Learner):
    """Moves a policy toward the episodes that did better than their group.

    Args:
        loss: The loss, with the policy to train and the objective.
        settings: How to train.
        rollouts: Where the episodes come from, which tells their number and their longest reply.
        credit: Gives an advantage for each token. Without it, each episode has one.
    """

    def __init__(
        self, loss: GRPOLoss, settings: Settings, rollouts: Rollouts, credit: Credit | None = None
    ) -> None:
        super().__init__(loss.policy, settings)
        self.loss, self.objective, self._rollouts = loss, loss.objective, rollouts
        self.credit = credit
        self.reference = self.policy.reference() if settings.kl else None
        self.buffer: ReplayBuffer | None = None
        self._replay = GroupSampler(settings.max_age)
        if (settings.passes, settings.minibatches, settings.max_age) != (1, 1, 0):
            episodes = rollouts.size * (settings.max_age + 1)
            storage, size = RaggedTokenStorage(episodes), episodes // settings.minibatches
            self.buffer = ReplayBuffer(storage, self._replay, size, seed=settings.seed)

    def update(self, sampled: TensorDict) -> dict[str, Any]:
        """Learn from one step's episodes, and write their advantages into them."""
        if self.reference is not None:
            with self.clock("reference"):
                score(sampled, self.reference, "ref_log_probs", self.policy.temperature)
        row = metrics.of_episodes(sampled)
        batch = self._with_advantages(sampled)
        row["lr"] = self.start_step()
        if self.settings.entropy_steps:
            self.loss.entropy = self.settings.entropy_at(self.steps + 1)
        updates: list[dict[str, float]] = []
        for minibatch in self._minibatches(batch):
            with self.clock("backward"):
                update = self._backward(minibatch, sampled, is_first=not updates)
            with self.clock("optimizer"):
                update["grad_norm"] = self.apply_gradients() if update["rows"] else 0.0
            updates.append(update)
        self.finish_step()
        return row | metrics.of_updates(updates)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"buffer": self.buffer}

    def _backward(self, batch: TensorDict, sampled: TensorDict, is_first: bool) -> dict[str, float]:
        """One minibatch's gradient. The step's first also checks the log-probs that it trains."""
        credit = [] if self.credit is None else [values(batch, ("credit", "full"))]
        with self.auditing(is_first) as gaps:
            update = self.new_gradients(lambda: self.loss.backward(batch, *credit))
            if is_first and "logprob_gap" not in update:  # No new episode was run.
                update["logprob_gap"] = metrics.logprob_gap(sampled, self.policy)
        if gaps:
            update["logprob_gap"] = max(update["logprob_gap"], *gaps)
        return update

    def _with_advantages(self, sampled: TensorDict) -> TensorDict:
        """Write each episode's advantage and any credit, and return the episodes to train on."""
        rewards, objective = sampled["reward"], self.objective
        groups, masks = sampled["group"], values(sampled, ("masks", "full"))
        if objective.overlong:
            lengths = torch.stack([mask.sum() for mask in masks])
            limit = self._rollouts.max_new_tokens
            rewards = rewards + objective.overlong_penalty(lengths / sampled["turns"], limit)
        credit = None
        if self.credit is not None:
            assign, shaped = self.credit, sampled.copy().set("reward", rewards)
            # Only the first rank has the episodes' text and rows, which a function may read.
            credit = on_first_rank(lambda: checked(assign(shaped), masks))
        kept = torch.ones_like(rewards, dtype=torch.bool)
        if objective.resample:
            kept = metrics.has_spread(sampled)
            if credit is not None:  # A group with equal totals may still have something to teach.
                kept = torch.isin(groups, groups[[bool(own.any()) for own in credit]])
            kept &= kept.cumsum(0) <= self._rollouts.size
        advantages = group_advantages(rewards, objective.advantage, group=groups)
        sampled["advantage"] = advantages * kept
        if credit is not None:
            sampled["credit", "full"] = column(map(torch.mul, credit, kept))
        return sampled if kept.all() or not kept.any() else sampled[kept.nonzero()[:, 0]]

    def _minibatches(self, batch: TensorDict) -> Iterator[TensorDict]:
        if self.buffer is None:
            yield batch
            return
        if self.settings.importance_cap is not None:
            score(batch, self.policy, "old_log_probs")
        self.in_mid_update = True
        self.buffer.extend(batch.exclude(*NOT_TRAINED))
        # A batch from older weights is as new as any: max_age counts from its arrival.
        self._replay.max_age = self.settings.max_age + metrics.staleness(batch, self.policy)
        self._replay.policy_version = self.policy.version
        for _ in range(self.settings.passes):
            yield from self.buffer
