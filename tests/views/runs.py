"""Runs with metrics that are known in advance."""

import workbench as wb
from tests.tasks.scripted import play
from workbench.chat.rollouts import episodes


def made_up(rewards, accuracy=None, **config):
    run = wb.Run({"seed": 0, **config})
    for step, reward in enumerate(rewards, 1):
        times = {"seconds": 4.0, "seconds/sample": 1.0, "seconds/backward": 2.0}
        terms = {"rewards/right": reward, "rewards/_$form^": 0.5}
        run.metrics.append(
            {"step": step, "reward": reward, "entropy": 1.0, "response_tokens": 3, **times, **terms}
        )
    for when, share in zip(("before", "after"), accuracy or (), strict=False):
        run.summary[when] = {"accuracy": share, "low": share - 0.1, "high": share + 0.05}
    return run


def with_rollouts(path=None):
    """Two steps of two groups of two. A reply names its step and its sample."""
    run = wb.Run({"seed": 0}, path)
    run.write()
    for step in (1, 2):
        reward = wb.Reward(lambda response: float(response.endswith("b")))
        rollout = play(["first", "second"], [f"step {step} a", f"step {step} b"], reward)
        run.record({"step": step, "reward": 0.5}, episodes(rollout))
    return run
