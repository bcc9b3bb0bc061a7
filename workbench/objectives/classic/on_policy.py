"""REINFORCE, A2C and PPO: objectives for steps that the current policy has just taken."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Categorical

from workbench.objectives.classic.batch import mean, per_step, read, report, require, within
from workbench.objectives.classic.networks import scalar
from workbench.objectives.classic.policies import CategoricalPolicy, TanhNormal, TanhNormalPolicy
from workbench.objectives.returns import gae
from workbench.objectives.surrogates import clip as clipped_loss

Stochastic = CategoricalPolicy | TanhNormalPolicy


def _score(policy: Stochastic, batch: TensorDictBase) -> tuple[Categorical | TanhNormal, Tensor]:
    distribution = policy.distribution(read(batch, "observation"))
    take = per_step if isinstance(distribution, Categorical) else read
    return distribution, distribution.log_prob(take(batch, "action"))


def _value_loss(value: nn.Module, batch: TensorDictBase) -> Tensor:
    error = scalar(value(read(batch, "observation"))) - per_step(batch, "value_target")
    return mean(batch, error.square())


def _gae(
    rollout: TensorDictBase, value: Tensor, next_value: Tensor, gamma: float, lmbda: float
) -> tuple[Tensor, Tensor]:
    ends = {k: per_step(rollout, ("next", k))[..., None] for k in ("reward", "done", "terminated")}
    if "valid" in rollout:  # An episode that runs into padding was cut short there.
        ends["done"] = ends["done"] | ~per_step(rollout, "valid").bool().roll(-1, -1)[..., None]
    return gae(**ends, value=value, next_value=next_value, gamma=gamma, lmbda=lmbda)


class ReinforceLoss(nn.Module):
    """REINFORCE (Williams, 1992): ``-(G - V(s)) log π(a|s)``, where ``G`` is the return to go.

    Returns ``loss_actor`` and, with a baseline, ``loss_value``, which is ``(V(s) - G)²``.

    Args:
        policy: The policy to train.
        value: The baseline ``V(observation) -> [*batch, 1]``, or ``None`` for none.
        gamma: The discount.
    """

    def __init__(
        self, policy: Stochastic, value: nn.Module | None = None, *, gamma: float = 0.99
    ) -> None:
        super().__init__()
        require(policy, CategoricalPolicy, TanhNormalPolicy)
        self.policy, self.value, self.gamma = policy, value, within("gamma", gamma, 0, 1)

    @torch.no_grad()
    def with_advantages(self, rollout: TensorDictBase) -> TensorDictBase:
        """Whole episodes ``[*batch, time]``, with ``advantage`` and ``value_target`` added."""
        zero = torch.zeros_like(per_step(rollout, ("next", "reward")))[..., None]
        _, returns = _gae(rollout, zero, zero, self.gamma, lmbda=1.0)
        baseline = zero if self.value is None else self.value(read(rollout, "observation"))
        return rollout.copy().update({"advantage": returns - baseline, "value_target": returns})

    def forward(self, batch: TensorDictBase) -> TensorDict:
        _, log_prob = _score(self.policy, batch)
        losses = {"actor": mean(batch, -per_step(batch, "advantage").detach() * log_prob)}
        if self.value is not None:
            losses["value"] = _value_loss(self.value, batch)
        return report(losses)


class A2CLoss(nn.Module):
    """Advantage actor-critic (Mnih et al., 2016): ``-A log π(a|s)``, with a bootstrapped ``A``.

    Returns ``loss_actor``, ``loss_value``, ``loss_entropy`` and the metric ``entropy``.

    Args:
        policy: The policy to train.
        value: The critic ``V(observation) -> [*batch, 1]``.
        gamma: The discount.
        lmbda: GAE's λ. At 1, advantages are the paper's n-step returns less ``V(s)``.
        value_weight: Multiplies the critic's squared error.
        entropy_weight: Multiplies the entropy bonus.
    """

    def __init__(
        self,
        policy: Stochastic,
        value: nn.Module,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.95,
        value_weight: float = 0.5,
        entropy_weight: float = 0.01,
    ) -> None:
        super().__init__()
        require(policy, CategoricalPolicy, TanhNormalPolicy)
        self.policy, self.value = policy, value
        self.gamma, self.lmbda = within("gamma", gamma, 0, 1), within("lmbda", lmbda, 0, 1)
        self.value_weight = within("value_weight", value_weight, 0)
        self.entropy_weight = within("entropy_weight", entropy_weight, 0)

    @torch.no_grad()
    def with_advantages(self, rollout: TensorDictBase) -> TensorDictBase:
        """The steps ``[*batch, time]``, with GAE's ``advantage`` and ``value_target`` added."""
        value = self.value(read(rollout, "observation"))
        next_value = self.value(read(rollout, ("next", "observation")))
        advantage, target = _gae(rollout, value, next_value, self.gamma, self.lmbda)
        return rollout.copy().update({"advantage": advantage, "value_target": target})

    def forward(self, batch: TensorDictBase) -> TensorDict:
        distribution, log_prob = _score(self.policy, batch)
        actor, metrics = self._actor(batch, log_prob, per_step(batch, "advantage").detach())
        entropy = mean(batch, distribution.entropy())
        losses = {
            "actor": mean(batch, actor),
            "value": self.value_weight * _value_loss(self.value, batch),
            "entropy": -self.entropy_weight * entropy,
        }
        return report(losses, entropy=entropy, **metrics)

    def _actor(
        self, batch: TensorDictBase, log_prob: Tensor, advantage: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return -advantage * log_prob, {}


class PPOLoss(A2CLoss):
    """PPO (Schulman et al., 2017): A2C with ``-min(ρA, clip(ρ) A)``, where ``ρ = π / π_old``.

    The clipping is ``wb.surrogates.clip``, the function that also trains language models, and it
    makes several passes over one batch safe. Adds the metric ``clipped``: the share of steps
    whose ratio is out of bounds.

    Args:
        policy: The policy to train, which recorded ``log_prob`` when it acted.
        value: The critic ``V(observation) -> [*batch, 1]``.
        clip: How far from 1 the ratio may move.
        **options: Those of :class:`A2CLoss`.
    """

    def __init__(
        self, policy: Stochastic, value: nn.Module, *, clip: float = 0.2, **options: float
    ) -> None:
        super().__init__(policy, value, **options)
        self.clip = within("clip", clip, 0)

    def _actor(
        self, batch: TensorDictBase, log_prob: Tensor, advantage: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        old = per_step(batch, "log_prob").detach()
        every = torch.ones_like(old, dtype=torch.bool)
        loss = clipped_loss(log_prob, old, advantage, every, low=self.clip, high=self.clip)
        outside = (log_prob.detach() - old).expm1().abs() > self.clip
        return loss, {"clipped": mean(batch, outside.float(), weighted=False)}
