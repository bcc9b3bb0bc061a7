"""Train each classic objective, print a Markdown table of returns, and fail if one falls short.

python -m tests.benchmarks.learn              # all ten, three seeds
python -m tests.benchmarks.learn ppo sac --seeds 7
"""

import argparse
import functools
import sys
import time
from typing import NamedTuple

import torch

import workbench as wb
from tests.benchmarks.report import table


class Task(NamedTuple):
    id: str
    horizon: int
    stop_at: float  # Training ends once the validation episodes average this.
    goal: float  # The test episodes must average this.


CARTPOLE = Task("CartPole-v1", 500, stop_at=500, goal=450)
PENDULUM = Task("Pendulum-v1", 200, stop_at=-190, goal=-250)
VALIDATION = {"episodes": 30, "seed": 10_000}
TEST = {"episodes": 100, "seed": 20_000}


def envs(task, count):
    return wb.SerialEnv(count, lambda: wb.GymEnv(task.id))


def evaluate(task, policy, episodes, seed):
    """The mean return of the greedy policy, over each env's first episode."""
    after = envs(task, episodes).rollout(task.horizon, policy.greedy, False, seed=seed)["next"]
    ended_before = after["done"].cumsum(1) > after["done"].long()
    return after["reward"].masked_fill(ended_before, 0).sum(1).mean().item()


def stepper(loss, lr):
    optimizer = torch.optim.Adam(loss.parameters(), lr, fused=True)

    def step(batch):
        optimizer.zero_grad()
        loss(batch)["loss"].backward()
        optimizer.step()
        if hasattr(loss, "update_targets"):
            loss.update_targets()

    return step


def train(task, policy, rollouts, update, *, check_every, limit):
    """Update on each rollout until the validation passes. Returns the env steps taken."""
    steps = checked = 0
    for rollout in rollouts:
        update(rollout)
        steps += rollout.numel()
        if steps - checked >= check_every:
            checked = steps
            if evaluate(task, policy, **VALIDATION) >= task.stop_at or steps >= limit:
                return steps


class Trained(NamedTuple):
    task: Task
    policy: torch.nn.Module
    steps: int
    buffer: object = None
    data_return: float | None = None


def on_policy(seed, kind, *, lr, passes=1, count=8, **size):
    policy = wb.CategoricalPolicy(wb.MLP(4, 2, activation=torch.nn.Tanh))
    loss = kind(policy, wb.MLP(4, 1))
    step = stepper(loss, lr)

    def update(rollout):
        batch = loss.with_advantages(rollout)
        advantage = batch["advantage"]
        batch["advantage"] = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        for _ in range(passes):
            step(batch)

    collector = wb.Collector(envs(CARTPOLE, count), policy, seed=seed, **size)
    steps = train(CARTPOLE, policy, collector, update, check_every=8_000, limit=400_000)
    return Trained(CARTPOLE, policy, steps)


def off_policy(seed, task, policy, loss, *, lr, updates_per_step, check_every, limit):
    buffer = wb.ReplayBuffer(wb.LazyTensorStorage(limit + check_every), batch_size=128, seed=seed)
    step = stepper(loss, lr)

    def update(rollout):
        buffer.extend(rollout.reshape(-1))
        for _ in range(int(updates_per_step * rollout.numel())):
            step(buffer.sample())

    collector = wb.Collector(envs(task, 4), policy, frames_per_batch=100, seed=seed)
    steps = train(task, policy, collector, update, check_every=check_every, limit=limit)
    return Trained(task, policy, steps, buffer)


def dqn(seed):
    policy = wb.EpsilonGreedyPolicy(wb.MLP(4, 2), epsilon=0.2)
    loss = wb.DQNLoss(policy, gamma=0.98, tau=0.05)  # At 0.99, Q diverges on some seeds.
    options = {"lr": 2e-3, "updates_per_step": 0.25, "check_every": 1_000, "limit": 100_000}
    return off_policy(seed, CARTPOLE, policy, loss, **options)


SWING = {"gamma": 0.97, "tau": 0.03}


def critics(count):
    return [wb.MLP(4, 1) for _ in range(count)]


def swing_up(seed, loss, updates_per_step=1):
    options = {"lr": 3e-3, "updates_per_step": updates_per_step, "check_every": 800}
    return off_policy(seed, PENDULUM, loss.policy, loss, limit=20_000, **options)


def deterministic():
    return wb.DeterministicPolicy(wb.MLP(3, 1), -2, 2, noise=0.3)


def stochastic():
    return wb.TanhNormalPolicy(wb.MLP(3, 2), -2, 2)


@functools.cache
def sac(seed):
    torch.manual_seed(seed)
    return swing_up(seed, wb.SACLoss(stochastic(), critics(2), **SWING))


def offline(seed, make_loss, updates):
    """A fixed number of updates on all that SAC collected, with no validation in the env."""
    data = sac(seed).buffer[:]
    torch.manual_seed(seed)
    buffer = wb.ReplayBuffer(wb.LazyTensorStorage(len(data)), batch_size=128, seed=seed)
    buffer.extend(data)
    loss = make_loss()
    step = stepper(loss, lr=3e-3)
    for _ in range(updates):
        step(buffer.sample())
    # SAC's run stops where episodes end, so the data holds only whole ones.
    data_return = (data["next", "reward"].sum() / data["next", "done"].sum()).item()
    return Trained(PENDULUM, loss.policy, len(data), data_return=data_return)


RECIPES = {
    "REINFORCE": lambda seed: on_policy(
        seed, wb.ReinforceLoss, count=1, episodes_per_batch=4, lr=1e-2
    ),
    "A2C": lambda seed: on_policy(seed, wb.A2CLoss, frames_per_batch=256, lr=2e-3),
    "PPO": lambda seed: on_policy(seed, wb.PPOLoss, frames_per_batch=1024, lr=3e-3, passes=10),
    "DQN": dqn,
    "DDPG": lambda seed: swing_up(seed, wb.DDPGLoss(deterministic(), *critics(1), **SWING)),
    "TD3": lambda seed: swing_up(seed, wb.TD3Loss(deterministic(), critics(2), **SWING)),
    "SAC": sac,
    "REDQ": lambda seed: swing_up(
        seed, wb.REDQLoss(stochastic(), critics(5), policy_delay=2, **SWING), updates_per_step=2
    ),
    "CQL": lambda seed: offline(
        seed, lambda: wb.CQLLoss(stochastic(), critics(2), samples=2, **SWING), updates=3_000
    ),
    "IQL": lambda seed: offline(
        seed, lambda: wb.IQLLoss(stochastic(), critics(2), wb.MLP(3, 1), **SWING), updates=3_000
    ),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", type=str.upper, help=" ".join(RECIPES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - RECIPES.keys():
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(RECIPES)}")
    torch.set_num_threads(1)

    rows, short = [], []
    for name in options.names or RECIPES:
        cells, steps = [], []
        for seed in options.seeds:
            began = time.process_time()
            torch.manual_seed(seed)
            run = RECIPES[name](seed)
            score = evaluate(run.task, run.policy, **TEST)
            online = run.data_return is None
            if not (score >= run.task.goal if online else score > run.data_return):
                short.append(f"{name} with seed {seed}")
            cells.append(f"{score:.0f}" + ("" if online else f" (data {run.data_return:.0f})"))
            steps.append(f"{run.steps / 1000:.1f}")
            took = f"{run.steps:,} steps and {time.process_time() - began:.0f} s"
            print(f"{name}, seed {seed}: {cells[-1]} after {took}", file=sys.stderr)
        rows.append([name, run.task.id, *cells, ", ".join(steps)])
    seeds = [f"Seed {seed}" for seed in options.seeds]
    print(table(["Objective", "Task", *seeds, "Env steps (thousands)"], rows))
    if short:
        sys.exit(f"Short of the goal: {', '.join(short)}.")


if __name__ == "__main__":
    main()
