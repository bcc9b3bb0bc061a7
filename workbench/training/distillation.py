"""``DistillTrainer``: GRPO's rollouts and update, with a teacher's KL added to the loss."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from workbench.chat.interfaces import Sampling
from workbench.chat.policy import sampling_with
from workbench.chat.rollouts import episodes
from workbench.distributed import ranks
from workbench.envs.base import EnvBase
from workbench.envs.chat.env import ChatEnv, chat_env
from workbench.envs.graph.terms import RewardTerm
from workbench.objectives.distillation import Direction, DistillLoss
from workbench.objectives.grpo import GRPOLoss
from workbench.runs import provenance
from workbench.training.grpo import GRPO
from workbench.training.rollouts import NOT_TRAINED
from workbench.training.trainer import GRPOTrainer
from workbench.wrappers.transformers import TransformersWrapper

logger = logging.getLogger("workbench")


class _TaughtLoss(GRPOLoss):
    """GRPO's loss plus the teacher's. With no advantages, GRPO's part runs no row."""

    def __init__(self, distill: DistillLoss, weight: float, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.distill, self.weight = distill, weight
        self.divergences: list[float] = []  # Of the present step's updates.

    def __call__(self, batch: TensorDict, advantages: Sequence[Tensor] | None = None) -> Tensor:
        return super().__call__(batch, advantages) + self.weight * self.distill(batch)

    def backward(
        self, batch: TensorDict, advantages: Sequence[Tensor] | None = None
    ) -> dict[str, float]:
        report = super().backward(batch, advantages)
        self.divergences.append(divergence := self.distill.backward(batch, self.weight)["loss"])
        return report | {"loss": report["loss"] + self.weight * divergence, "rows": len(batch)}


class _Distillation(GRPO):
    loss: _TaughtLoss

    def __init__(self, compares_rewards: bool, *args: Any) -> None:
        super().__init__(*args)
        self._hidden = () if compares_rewards else ("reward", "reward_max", "no_spread", "clipped")

    def update(self, sampled: TensorDict) -> dict[str, Any]:
        self.loss.divergences.clear()
        row = {k: v for k, v in super().update(sampled).items() if k not in self._hidden}
        return {"teacher_kl": fmean(self.loss.divergences)} | row


class DistillTrainer(GRPOTrainer):
    """Trains a policy toward a teacher's whole distribution, on the policy's own episodes.

    Args:
        policy: The student, a ``TransformersWrapper``.
        env: A ``ChatEnv``. With no reward, the policy learns from the teacher alone, and a group
            of one will do. With a reward, the teacher's KL is added to GRPO's loss.
        teacher: A ``TransformersWrapper`` with the policy's tokenizer.
        direction: ``"reverse"`` for ``KL(policy ‖ teacher)``, or ``"forward"``.
        teacher_weight: The weight of that KL in the loss.
        **options: Those of ``GRPOTrainer``, such as ``out``, ``resume``, ``lr`` and ``seed``. If
            the env has no reward, ``eval_prompts`` measures the KL in place of an accuracy.
    """

    _needs_rewards = False

    def __init__(
        self,
        policy: TransformersWrapper,
        env: EnvBase,
        teacher: TransformersWrapper,
        *,
        direction: Direction = "reverse",
        teacher_weight: float = 1.0,
        **options: Any,
    ) -> None:
        if not 0 < teacher_weight < math.inf:
            raise ValueError(f"teacher_weight must be more than 0, not {teacher_weight}.")
        self._distill, self._weight = DistillLoss(policy, teacher, direction), teacher_weight
        base, terms = chat_env(env), [t for t in env.transforms if isinstance(t, RewardTerm)]
        own = type(base) is not ChatEnv  # A subclass may give rewards itself.
        self._is_scored = own or any(not term.shaping for term in terms)
        pays = own or any(any(term.weights.values()) for term in terms if not term.shaping)
        if pays and base.group_size == 1:
            logger.warning(
                "A group of one has nothing to be compared with, so only the teacher is learned "
                "from. To learn from the reward too, use group_size=2 or more."
            )
        if teacher._shards:
            raise ValueError("Each rank needs a whole teacher. Do not pass it to wb.shard.")
        ranks.register(self)
        self.teacher = teacher
        self._make_loss = partial(_TaughtLoss, self._distill, teacher_weight)
        self._make_algorithm = partial(_Distillation, pays and base.group_size > 1)
        super().__init__(policy, env, **options)

    def describe(self) -> dict[str, Any]:
        config = super().describe() | {"teacher": self.teacher.model.config.name_or_path}
        config["objective"] += f" with a teacher's {self._distill.direction} KL"
        return config | {"teacher_weight": self._weight}

    def identify(self) -> dict[str, Any]:
        config = super().identify()
        # A teacher is known by its weights and not by its name, as its folder may have moved.
        config["details"] |= provenance.settings_of(teacher=self.teacher) | {"teacher": "given"}
        return config

    @torch.no_grad()
    def _accuracy(self) -> dict[str, Any] | None:
        if self.eval_prompts is None or self._is_scored:
            return super()._accuracy()
        sampling = Sampling(self.policy.temperature, torch.Generator().manual_seed(0))
        with sampling_with(self.policy, sampling) as actor, ExitStack() as afterwards:
            afterwards.callback(self.env.load_state_dict, self.env.state_dict())
            batch = episodes(self.env.with_prompts(self.eval_prompts).rollout(policy=actor))
        return {"eval_loss": self._kl_of(batch.exclude(*NOT_TRAINED)), "prompts": len(batch)}

    @ranks.collective
    def _kl_of(self, batch: TensorDict) -> float:
        """Evaluation runs on rank 0, but every rank must ask its own teacher about its own rows."""
        return float(self._distill(batch))
