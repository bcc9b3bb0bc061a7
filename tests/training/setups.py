"""A task that a tiny random model can learn: write letters rather than other bytes."""

import torch

import workbench as wb
from tests.tiny import tiny_policy

ROWS = [{"prompt": f"question {i}", "answer": str(i)} for i in range(7)]
HELD_OUT = [{"prompt": f"held out {i}", "answer": str(i)} for i in range(5)]


def letters(response):
    return sum(c.isascii() and c.isalpha() for c in response) / 4


def correct(response):
    return float(letters(response) >= 0.5)


def make_env(reward=letters, rows=ROWS, **options):
    options = dict(group_size=4, prompts_per_batch=4) | options
    return wb.ChatEnv(rows, **options).append_transform(wb.Reward(reward))


def make_trainer(reward=letters, objective="grpo", policy=None, env=None, **options):
    policy = policy or tiny_policy(max_new_tokens=4)
    return wb.GRPOTrainer(policy, env or make_env(reward), objective, **dict(lr=1e-2) | options)


def weights(policy):
    return torch.cat([weight.detach().flatten() for weight in policy.model.parameters()])


def untimed(run):
    return [{k: v for k, v in row.items() if not k.startswith("seconds")} for row in run.metrics]
