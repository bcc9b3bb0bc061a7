"""Policies: a plain network, and the way that its output becomes an action.

Called on a TensorDict, a policy explores: it reads ``observation`` and writes ``action``.
``policy.greedy`` does the same with its best action. Either can drive ``env.rollout``.
"""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Categorical

Bound = float | Sequence[float] | Tensor


class Policy(nn.Module):
    """What the four policies have in common."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def best(self, observation: Tensor) -> Tensor:
        """The action to take when not exploring."""
        return self.network(observation).argmax(-1)

    @torch.no_grad()
    def greedy(self, td: TensorDictBase) -> TensorDictBase:
        """Write the best ``action`` for the ``observation``."""
        return td.set("action", self.best(td["observation"]))


class CategoricalPolicy(Policy):
    """Samples a discrete action from the network's logits, and records its ``log_prob``."""

    def distribution(self, observation: Tensor) -> Categorical:
        """The distribution over actions."""
        return Categorical(logits=self.network(observation), validate_args=False)

    @torch.no_grad()
    def forward(self, td: TensorDictBase) -> TensorDictBase:
        log_probs = self.network(td["observation"]).log_softmax(-1)
        # The Gumbel-max trick: a few operations, where building a distribution takes many.
        action = (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(-1, True)
        td.set("log_prob", log_probs.gather(-1, action).squeeze(-1))
        return td.set("action", action.squeeze(-1))


class EpsilonGreedyPolicy(Policy):
    """Takes the action of highest value, or with probability ``epsilon`` a random one.

    Set ``policy.epsilon`` at any time to anneal it.
    """

    def __init__(self, network: nn.Module, epsilon: float = 0.1) -> None:
        super().__init__(network)
        self.epsilon = epsilon

    @torch.no_grad()
    def forward(self, td: TensorDictBase) -> TensorDictBase:
        values = self.network(td["observation"])
        best = values.argmax(-1)
        explore = torch.rand(best.shape, device=best.device) < self.epsilon
        return td.set("action", torch.randint_like(best, values.shape[-1]).where(explore, best))


class BoundedPolicy(Policy):
    """A policy whose actions lie between ``low`` and ``high``: ``centre ± radius``."""

    centre: Tensor
    radius: Tensor

    def __init__(self, network: nn.Module, low: Bound = -1.0, high: Bound = 1.0) -> None:
        super().__init__(network)
        lower, upper = (torch.as_tensor(b, dtype=torch.get_default_dtype()) for b in (low, high))
        if not ((upper - lower).isfinite() & (lower < upper)).all():
            raise ValueError(f"Action bounds must be finite with low < high, not {low} and {high}.")
        self.register_buffer("centre", (upper + lower) / 2)
        self.register_buffer("radius", (upper - lower) / 2)

    def clamp(self, action: Tensor) -> Tensor:
        """The nearest action within the bounds."""
        return action.clamp(self.centre - self.radius, self.centre + self.radius)


class DeterministicPolicy(BoundedPolicy):
    """Squashes the network's output into ``[low, high]``, and explores by Gaussian noise.

    ``noise`` is the standard deviation, as a share of half of the range.
    """

    def __init__(
        self, network: nn.Module, low: Bound = -1.0, high: Bound = 1.0, noise: float = 0.1
    ) -> None:
        super().__init__(network, low, high)
        self.noise = noise

    def best(self, observation: Tensor) -> Tensor:
        return self.centre.addcmul(self.radius, self.network(observation).tanh())

    @torch.no_grad()
    def forward(self, td: TensorDictBase) -> TensorDictBase:
        action = self.best(td["observation"])
        noise = self.noise * self.radius * torch.randn_like(action)
        return td.set("action", self.clamp(action + noise))


class TanhNormal:
    """The distribution of ``centre + radius · tanh(u)``, with ``u`` normal in each dimension."""

    def __init__(self, mean: Tensor, log_std: Tensor, centre: Tensor, radius: Tensor) -> None:
        self.mean, self.log_std, self.std = mean, log_std, log_std.exp()
        self.centre, self.radius = centre, radius

    def draw(self, *count: int) -> tuple[Tensor, Tensor]:
        """Differentiable samples ``[*count, *batch, actions]``, and their log-probabilities."""
        noise = torch.randn_like(self.mean.expand(*count, *self.mean.shape))
        u = self.mean.addcmul(self.std, noise)
        return self.centre.addcmul(self.radius, u.tanh()), self._log_density(u, noise)

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-density. An action on a bound counts as just inside it, so this is finite."""
        if action.shape[-1:] != self.mean.shape[-1:]:
            raise ValueError(
                f"The actions are {list(action.shape)}, but the policy's are "
                f"{list(self.mean.shape)}. Its network needs two outputs for each action dimension."
            )
        edge = 1 - torch.finfo(action.dtype).resolution
        u = ((action - self.centre) / self.radius).clamp(-edge, edge).atanh()
        return self._log_density(u, (u - self.mean) / self.std)

    def entropy(self) -> Tensor:
        """A one-sample estimate, as there is no closed form."""
        return -self.draw()[1]

    def _log_density(self, u: Tensor, noise: Tensor) -> Tensor:
        # The normal's density over the slope of the squashing, radius · 4 / (eᵘ + e⁻ᵘ)². That form
        # of 1 - tanh²u stays exact where tanh rounds to 1.
        constant = (4 * math.sqrt(2 * math.pi) * self.radius).log()
        return (2 * u.logaddexp(-u) - self.log_std - (noise * noise / 2 + constant)).sum(-1)


class TanhNormalPolicy(BoundedPolicy):
    """Samples a Gaussian squashed into ``[low, high]``, and records the action's ``log_prob``.

    The network gives the means and then the log standard deviations, which are clamped to
    ``[-5, 2]``: twice as many outputs as the action has dimensions.
    """

    def distribution(self, observation: Tensor) -> TanhNormal:
        """The distribution over actions."""
        output = self.network(observation)
        if output.shape[-1] % 2:
            raise ValueError(
                f"The network has {output.shape[-1]} outputs, but needs two for each action "
                "dimension: a mean and a log standard deviation."
            )
        mean, log_std = output.chunk(2, -1)
        return TanhNormal(mean, log_std.clamp(-5, 2), self.centre, self.radius)

    def best(self, observation: Tensor) -> Tensor:
        return self.centre + self.radius * self.distribution(observation).mean.tanh()

    @torch.no_grad()
    def forward(self, td: TensorDictBase) -> TensorDictBase:
        distribution = self.distribution(td["observation"])
        action, _ = distribution.draw()
        # Score the rounded action as a loss will, so that PPO's ratio starts at 1 near a bound too.
        return td.set("action", action).set("log_prob", distribution.log_prob(action))
