"""SAC and REDQ: an actor that climbs ``Q(s, a)`` while it keeps some entropy."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from workbench._base.arguments import as_count
from workbench.objectives.classic.batch import bellman, mean, read, report, require, within
from workbench.objectives.classic.networks import Ensemble, frozen_call
from workbench.objectives.classic.off_policy import OffPolicyLoss, fit
from workbench.objectives.classic.policies import TanhNormalPolicy


class SACLoss(OffPolicyLoss):
    """Soft actor-critic (Haarnoja et al., 2018), with a learned temperature ``α``.

    ``Q`` learns ``r + γ (min Q'(s', a') - α log π(a'|s'))``, the actor minimises
    ``α log π(a|s) - min Q(s, a)``, and ``α`` grows while the entropy is under its target.
    Returns ``loss_q``, ``loss_actor``, ``loss_alpha``, ``alpha``, ``entropy`` and ``td_error``.

    Args:
        policy: The actor ``π``.
        critics: Usually two ``Q(observation, action) -> [*batch, 1]``.
        alpha: The first temperature. To fix it, call ``loss.log_alpha.requires_grad_(False)``.
        target_entropy: By default -1 for each action dimension, as if the bounds were ±1.
        policy_delay: The actor and ``α`` have a loss once in this many ``update_targets`` calls.
        gamma: The discount.
        tau: How far ``update_targets`` moves.
    """

    critics: Ensemble

    def __init__(
        self,
        policy: TanhNormalPolicy,
        critics: Iterable[nn.Module],
        *,
        alpha: float = 1.0,
        target_entropy: float | None = None,
        policy_delay: int = 1,
        gamma: float = 0.99,
        tau: float = 0.005,
    ) -> None:
        require(policy, TanhNormalPolicy)
        super().__init__(gamma, tau, policy_delay, critics=Ensemble(critics))
        self.policy, self.target_entropy = policy, target_entropy
        log_alpha = math.log(within("alpha", alpha, 1e-12))
        self.log_alpha = nn.Parameter(policy.radius.new_tensor(log_alpha))

    def forward(self, batch: TensorDictBase) -> TensorDict:
        observation, alpha = read(batch, "observation"), self.log_alpha.detach().exp()
        with torch.no_grad():
            after = read(batch, ("next", "observation"))
            target = bellman(batch, self._next_value(after, alpha), self.gamma)
        q = self.critics(observation, read(batch, "action"))
        loss_q, td_error = fit(batch, q, target)
        losses = self._critic_losses(batch, q, loss_q)
        if not self._actor_is_due:
            return report(losses, alpha=alpha, td_error=td_error)

        action, log_prob = self.policy.distribution(observation).draw()
        value = self._actor_value(frozen_call(self.critics, observation, action))
        losses["actor"] = mean(batch, alpha * log_prob - value)
        wanted: Tensor | float | None = self.target_entropy
        if wanted is None:
            wanted = (self.policy.radius.log() - 1).expand(action.shape[-1]).sum()
        losses["alpha"] = -self.log_alpha * mean(batch, log_prob.detach() + wanted)
        entropy = -mean(batch, log_prob.detach(), weighted=False)
        return report(losses, alpha=alpha, entropy=entropy, td_error=td_error)

    # REDQ and CQL are SAC with other answers to these three.

    def _next_value(self, after: Tensor, alpha: Tensor) -> Tensor:
        action, log_prob = self.policy.distribution(after).draw()
        return self.targets["critics"](after, action).amin(0) - alpha * log_prob

    def _critic_losses(self, batch: TensorDictBase, q: Tensor, loss_q: Tensor) -> dict[str, Tensor]:
        return {"q": loss_q}

    def _actor_value(self, q: Tensor) -> Tensor:
        return q.amin(0)


class REDQLoss(SACLoss):
    """REDQ (Chen et al., 2021): SAC with many critics, for many updates to each env step.

    The target takes the minimum over a random few of the critics, and the actor climbs the mean
    of all. ``loss_q`` is the mean over the critics.

    Args:
        policy: The actor ``π``.
        critics: The paper has ten ``Q(observation, action) -> [*batch, 1]``.
        subset: How many critics each target is drawn from.
        **options: Those of :class:`SACLoss`. The paper's ``policy_delay`` is the number of
            updates to each env step.
    """

    def __init__(
        self,
        policy: TanhNormalPolicy,
        critics: Iterable[nn.Module],
        *,
        subset: int = 2,
        **options: Any,
    ) -> None:
        super().__init__(policy, critics, **options)
        self.subset = as_count(subset, "subset", most=len(self.critics.members))

    def _next_value(self, after: Tensor, alpha: Tensor) -> Tensor:
        few = torch.randperm(len(self.critics.members))[: self.subset]
        action, log_prob = self.policy.distribution(after).draw()
        return self.targets["critics"](after, action, only=few).amin(0) - alpha * log_prob

    def _critic_losses(self, batch: TensorDictBase, q: Tensor, loss_q: Tensor) -> dict[str, Tensor]:
        return {"q": loss_q / len(q)}

    def _actor_value(self, q: Tensor) -> Tensor:
        return q.mean(0)
