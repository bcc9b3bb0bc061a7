"""DDPG and TD3: a deterministic actor that climbs a learned ``Q(s, a)``."""

from collections.abc import Iterable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from workbench.objectives.classic.batch import bellman, mean, read, report, require, within
from workbench.objectives.classic.networks import Ensemble, frozen_call, scalar
from workbench.objectives.classic.off_policy import OffPolicyLoss, fit
from workbench.objectives.classic.policies import DeterministicPolicy


def _climb(batch: TensorDictBase, policy: DeterministicPolicy, critic: nn.Module) -> Tensor:
    observation = read(batch, "observation")
    return mean(batch, -scalar(frozen_call(critic, observation, policy.best(observation))))


class DDPGLoss(OffPolicyLoss):
    """DDPG (Lillicrap et al., 2016): ``Q`` learns ``r + γ Q'(s', μ'(s'))``; ``μ`` climbs ``Q``.

    Returns ``loss_q``, ``loss_actor`` and each step's ``td_error``.

    Args:
        policy: The actor ``μ``.
        critic: ``Q(observation, action) -> [*batch, 1]``.
        gamma: The discount.
        tau: How far ``update_targets`` moves.
    """

    policy: DeterministicPolicy
    critic: nn.Module

    def __init__(
        self,
        policy: DeterministicPolicy,
        critic: nn.Module,
        *,
        gamma: float = 0.99,
        tau: float = 0.005,
    ) -> None:
        require(policy, DeterministicPolicy)
        super().__init__(gamma, tau, policy=policy, critic=critic)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        with torch.no_grad():
            after = read(batch, ("next", "observation"))
            next_q = self.targets["critic"](after, self.targets["policy"].best(after))
            target = bellman(batch, scalar(next_q), self.gamma)
        q = scalar(self.critic(read(batch, "observation"), read(batch, "action")))
        loss_q, td_error = fit(batch, q[None], target)
        losses = {"q": loss_q, "actor": _climb(batch, self.policy, self.critic)}
        return report(losses, td_error=td_error)


class TD3Loss(OffPolicyLoss):
    """TD3 (Fujimoto et al., 2018): DDPG with twin critics, a noisy target action and a slow actor.

    Returns ``loss_q``, each step's ``td_error`` and, when the actor is due, ``loss_actor``.

    Args:
        policy: The actor ``μ``.
        critics: Usually two ``Q(observation, action) -> [*batch, 1]``; ``μ`` climbs the first.
        noise: The deviation of the noise on the target action, as a share of half of the range.
        noise_clip: The limit of that noise, in the same unit.
        policy_delay: The actor and the targets move once in this many ``update_targets`` calls.
        gamma: The discount.
        tau: How far ``update_targets`` moves.
    """

    policy: DeterministicPolicy
    critics: Ensemble

    def __init__(
        self,
        policy: DeterministicPolicy,
        critics: Iterable[nn.Module],
        *,
        noise: float = 0.2,
        noise_clip: float = 0.5,
        policy_delay: int = 2,
        gamma: float = 0.99,
        tau: float = 0.005,
    ) -> None:
        require(policy, DeterministicPolicy)
        super().__init__(gamma, tau, policy_delay, policy=policy, critics=Ensemble(critics))
        self.noise, self.noise_clip = within("noise", noise, 0), within("noise_clip", noise_clip, 0)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        with torch.no_grad():
            after = read(batch, ("next", "observation"))
            action = self.targets["policy"].best(after)
            noise = (self.noise * torch.randn_like(action)).clamp(-self.noise_clip, self.noise_clip)
            action = self.policy.clamp(action + self.policy.radius * noise)
            target = bellman(batch, self.targets["critics"](after, action).amin(0), self.gamma)
        q = self.critics(read(batch, "observation"), read(batch, "action"))
        loss_q, td_error = fit(batch, q, target)
        losses = {"q": loss_q}
        if self._actor_is_due:
            losses["actor"] = _climb(batch, self.policy, self.critics.members[0])
        return report(losses, td_error=td_error)

    def update_targets(self) -> None:
        """Count a step, and move the targets if the actor has moved. Call it after every step."""
        if self._actor_is_due:
            super().update_targets()
        else:
            self.set_extra_state(self._updates + 1)
