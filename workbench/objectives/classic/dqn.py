"""Deep Q-learning."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torch.nn.functional import huber_loss

from workbench.objectives.classic.batch import bellman, mean, per_step, read, report, require
from workbench.objectives.classic.off_policy import OffPolicyLoss
from workbench.objectives.classic.policies import EpsilonGreedyPolicy


class DQNLoss(OffPolicyLoss):
    """DQN (Mnih et al., 2015): the Huber loss between ``Q(s, a)`` and ``r + γ Q'(s', a')``.

    Returns ``loss_q``, and each step's absolute ``td_error`` for prioritised replay.

    Args:
        policy: Its network is ``Q(observation) -> [*batch, actions]``.
        double: Choose ``a'`` by ``Q`` (van Hasselt et al., 2016), not by the target ``Q'``.
        gamma: The discount.
        tau: How far ``update_targets`` moves. For the paper's copies, use 1 and call it seldom.
    """

    q: nn.Module

    def __init__(
        self,
        policy: EpsilonGreedyPolicy,
        *,
        double: bool = True,
        gamma: float = 0.99,
        tau: float = 0.005,
    ) -> None:
        require(policy, EpsilonGreedyPolicy)
        super().__init__(gamma, tau, q=policy.network)
        self.double_q = double

    def forward(self, batch: TensorDictBase) -> TensorDict:
        with torch.no_grad():
            after = read(batch, ("next", "observation"))
            values = self.targets["q"](after)
            best = (self.q(after) if self.double_q else values).argmax(-1, keepdim=True)
            target = bellman(batch, values.gather(-1, best).squeeze(-1), self.gamma)
        action = per_step(batch, "action")[..., None]
        q = self.q(read(batch, "observation")).gather(-1, action).squeeze(-1)
        loss = mean(batch, huber_loss(q, target, reduction="none"))
        return report({"q": loss}, td_error=(q - target).abs())
