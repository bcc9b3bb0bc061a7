"""Each objective with random weights, and a random batch for it."""

import torch
from tensordict import TensorDict

import workbench as wb

NAMES = ["reinforce", "a2c", "ppo", "dqn", "ddpg", "td3", "sac", "redq", "cql", "iql"]
ON_POLICY, OFF_POLICY = NAMES[:3], NAMES[3:]
OBSERVATIONS, ACTIONS = 8, 4


def build(name, *, size=32, width=16, discrete=False, bounds=(-1.0, 1.0), **options):
    """``(loss, batch)``. ``discrete`` gives an on-policy loss a categorical policy."""
    torch.manual_seed(0)

    def mlp(inputs, outputs):
        return wb.MLP(inputs, outputs, (width, width))

    def critics(count):
        return [mlp(OBSERVATIONS + ACTIONS, 1) for _ in range(count)]

    if name == "dqn":
        policy = wb.EpsilonGreedyPolicy(mlp(OBSERVATIONS, ACTIONS))
    elif discrete:
        policy = wb.CategoricalPolicy(mlp(OBSERVATIONS, ACTIONS))
    elif name in ("ddpg", "td3"):
        policy = wb.DeterministicPolicy(mlp(OBSERVATIONS, ACTIONS), *bounds)
    else:
        policy = wb.TanhNormalPolicy(mlp(OBSERVATIONS, 2 * ACTIONS), *bounds)
    value = mlp(OBSERVATIONS, 1)
    kind, *networks = {
        "reinforce": (wb.ReinforceLoss, value),
        "a2c": (wb.A2CLoss, value),
        "ppo": (wb.PPOLoss, value),
        "dqn": (wb.DQNLoss,),
        "ddpg": (wb.DDPGLoss, *critics(1)),
        "td3": (wb.TD3Loss, critics(2)),
        "sac": (wb.SACLoss, critics(2)),
        "redq": (wb.REDQLoss, critics(10)),
        "cql": (wb.CQLLoss, critics(2)),
        "iql": (wb.IQLLoss, critics(2), value),
    }[name]
    loss = kind(policy, *networks, **options)

    # As in mid-training, the targets and the policy that acted differ from the live networks.
    for key, weight in loss.named_parameters():
        if key.startswith("targets."):
            weight.add_(0.1 * torch.randn_like(weight))
    batch = policy(steps(size))
    if name in ON_POLICY:
        batch["log_prob"] += 0.3 * torch.randn(size)
        batch["advantage"], batch["value_target"] = torch.randn(2, size, 1)
    if batch["action"].is_floating_point():
        # Nearer the bounds, atanh magnifies float32's rounding past the tests' tolerance.
        batch["action"] = policy.centre + 0.98 * (batch["action"] - policy.centre)
    return loss, batch


def steps(*size):
    terminated, truncated = torch.rand(2, *size, 1) < 0.2
    after = {
        "observation": torch.randn(*size, OBSERVATIONS),
        "reward": torch.randn(*size, 1),
        "terminated": terminated,
        "truncated": truncated,
        "done": terminated | truncated,
    }
    return TensorDict({"observation": torch.randn(*size, OBSERVATIONS), "next": after}, size)
