"""CQL and IQL: two ways to learn from a fixed data set without trusting actions that it lacks."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from workbench._base.arguments import as_count
from workbench.objectives.classic.batch import bellman, mean, read, report, require, within
from workbench.objectives.classic.networks import Ensemble, scalar
from workbench.objectives.classic.off_policy import OffPolicyLoss, fit
from workbench.objectives.classic.policies import TanhNormalPolicy
from workbench.objectives.classic.soft import SACLoss


class CQLLoss(SACLoss):
    """Conservative Q-learning (Kumar et al., 2020): SAC with ``log Σₐ exp Q(s, a) - Q(s, data)``.

    That penalty, ``loss_conservative``, pushes down the value of actions that are not in the
    data. The sum is estimated by importance sampling. The target has no entropy term.

    Args:
        policy: The actor ``π``.
        critics: Usually two ``Q(observation, action) -> [*batch, 1]``.
        penalty: The weight of the penalty.
        samples: Actions drawn from each of three sources: uniform, ``π(s)`` and ``π(s')``.
        **options: Those of :class:`SACLoss`.
    """

    def __init__(
        self,
        policy: TanhNormalPolicy,
        critics: Iterable[nn.Module],
        *,
        penalty: float = 1.0,
        samples: int = 10,
        **options: Any,
    ) -> None:
        super().__init__(policy, critics, **options)
        self.penalty = within("penalty", penalty, 0)
        self.samples = as_count(samples, "samples")

    def _next_value(self, after: Tensor, alpha: Tensor) -> Tensor:
        return super()._next_value(after, torch.zeros_like(alpha))

    def _critic_losses(self, batch: TensorDictBase, q: Tensor, loss_q: Tensor) -> dict[str, Tensor]:
        observation, after = read(batch, "observation"), read(batch, ("next", "observation"))
        with torch.no_grad():
            here, log_here = self.policy.distribution(observation).draw(self.samples)
            there, log_there = self.policy.distribution(after).draw(self.samples)
            radius = self.policy.radius.expand_as(here)
            anywhere = self.policy.centre + radius * torch.empty_like(here).uniform_(-1, 1)
            actions = torch.cat([here, there, anywhere])
            log_density = torch.cat([log_here, log_there, -(2 * radius).log().sum(-1)])
        repeated = observation.expand(len(actions), *observation.shape)
        values = self.critics(repeated.flatten(0, 1), actions.flatten(0, 1))
        soft_max = (values.unflatten(1, (len(actions), -1)) - log_density).logsumexp(1)
        return {"q": loss_q, "conservative": self.penalty * mean(batch, (soft_max - q).sum(0))}


class IQLLoss(OffPolicyLoss):
    """Implicit Q-learning (Kostrikov et al., 2022), which only ever values the data's actions.

    ``V`` learns an upper expectile of ``Q'(s, a)``, ``Q`` learns ``r + γ V(s')``, and the actor
    imitates the data with weights ``exp(β (Q' - V))``, at most 100. Returns ``loss_value``,
    ``loss_q``, ``loss_actor`` and each step's ``td_error``.

    Args:
        policy: The actor ``π``.
        critics: Usually two ``Q(observation, action) -> [*batch, 1]``.
        value: ``V(observation) -> [*batch, 1]``.
        expectile: At 0.5, ``V`` values the data's policy; towards 1, its best actions.
        beta: At 0, the actor imitates every action alike.
        gamma: The discount.
        tau: How far ``update_targets`` moves.
    """

    critics: Ensemble

    def __init__(
        self,
        policy: TanhNormalPolicy,
        critics: Iterable[nn.Module],
        value: nn.Module,
        *,
        expectile: float = 0.7,
        beta: float = 3.0,
        gamma: float = 0.99,
        tau: float = 0.005,
    ) -> None:
        require(policy, TanhNormalPolicy)
        super().__init__(gamma, tau, critics=Ensemble(critics))
        self.policy, self.value = policy, value
        self.expectile, self.beta = within("expectile", expectile, 0, 1), within("beta", beta, 0)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        observation, action = read(batch, "observation"), read(batch, "action")
        with torch.no_grad():
            next_value = scalar(self.value(read(batch, ("next", "observation"))))
            target = bellman(batch, next_value, self.gamma)
            q = self.targets["critics"](observation, action).amin(0)
        loss_q, td_error = fit(batch, self.critics(observation, action), target)

        advantage = q - scalar(self.value(observation))
        side = torch.where(advantage > 0, self.expectile, 1 - self.expectile)
        weight = (self.beta * advantage.detach()).exp().clamp(max=100)
        log_prob = self.policy.distribution(observation).log_prob(action)
        losses = {
            "value": mean(batch, side * advantage.square()),
            "q": loss_q,
            "actor": mean(batch, -weight * log_prob),
        }
        return report(losses, td_error=td_error)
