"""What the off-policy objectives share: a discount, and target networks that trail behind."""

import copy
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from workbench._base.arguments import as_count
from workbench.objectives.classic.batch import mean, within


class OffPolicyLoss(nn.Module):
    """Holds the named networks, and a copy of each in ``targets``."""

    def __init__(self, gamma: float, tau: float, delay: int = 1, **networks: nn.Module) -> None:
        super().__init__()
        self.gamma, self.tau = within("gamma", gamma, 0, 1), within("tau", tau, 0, 1)
        self.delay = as_count(delay, "policy_delay")
        for name, network in networks.items():
            self.add_module(name, network)
        self.targets: Any = nn.ModuleDict({name: copy.deepcopy(n) for name, n in networks.items()})
        self.targets.requires_grad_(False)
        self.set_extra_state(0)

    @torch.no_grad()
    def update_targets(self) -> None:
        """Move the target networks a share ``tau`` of the way. Call it after every step."""
        for name, target in self.targets.items():
            network = self.get_submodule(name)
            for old, new in zip(target.parameters(), network.parameters(), strict=True):
                old.lerp_(new, self.tau)  # Polyak averaging: θ' ← θ' + τ (θ - θ').
            for buffer, current in zip(target.buffers(), network.buffers(), strict=True):
                buffer.copy_(current)  # Buffers, such as running means, are not averaged.
        self.set_extra_state(self._updates + 1)

    def get_extra_state(self) -> int:
        return self._updates

    def set_extra_state(self, state: int) -> None:
        # `forward` reads the flag and not the count, which would be compiled anew at every step.
        self._updates, self._actor_is_due = state, state % self.delay == 0


def fit(batch: TensorDictBase, q: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The squared errors of ``[critics, *batch]`` values, summed, and each step's largest error."""
    error = q - target
    return mean(batch, (error * error).sum(0)), error.detach().abs().amax(0)
