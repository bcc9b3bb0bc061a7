"""Transforms that follow an episode: its length and its rewards."""

import math

import torch
from torch import Tensor

from workbench._base.arguments import as_count
from workbench.envs.graph.transform import Transform
from workbench.envs.graph.view import View
from workbench.envs.records import Key, constant
from workbench.envs.specs import Bounded, Composite, Unbounded


class StepCounter(Transform):
    """Counts each episode's steps in `"step_count"`, and truncates it at `max_steps`."""

    def __init__(self, max_steps: int | None = None, key: Key = "step_count") -> None:
        max_steps = None if max_steps is None else as_count(max_steps, "max_steps")
        super().__init__([], [key, "truncated"] if max_steps else [key], root_keys=[key])
        self.max_steps, self.key = max_steps, key

    def reset(self, td: View, rows: Tensor | None) -> None:
        td[self.key] = constant(0, td.batch_size)

    def step(self, root: View, td: View) -> None:
        count = _carried(root, self.key)
        if count.numel() == 1:
            count = constant(highest := int(count.item()) + 1, td.batch_size)
        else:
            highest = int((count := count + 1).max())
        td[self.key] = count
        if self.max_steps and highest >= self.max_steps:
            td["truncated"] |= (count >= self.max_steps).to(td["truncated"].device)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec[self.key] = Bounded(0, self.max_steps or 2**53, 1, torch.int64)
        return spec

    def __repr__(self) -> str:
        return f"StepCounter({self.max_steps or ''})"


class RewardSum(Transform):
    """Adds up each episode's rewards in `"episode_reward"`. Unscored steps add nothing."""

    def __init__(self, in_key: Key = "reward", out_key: Key = "episode_reward") -> None:
        super().__init__([in_key], [out_key], root_keys=[out_key])

    def reset(self, td: View, rows: Tensor | None) -> None:
        td[self.out_keys[0]] = torch.zeros(*td.batch_size, 1)

    def step(self, root: View, td: View) -> None:
        reward, key = td[self.in_keys[0]], self.out_keys[0]
        td[key] = _carried(root, key) + reward.masked_fill(reward.isnan(), 0).cpu().float()

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec[self.out_keys[0]] = Unbounded(1)
        return spec


class RewardScaling(Transform):
    """Replaces the reward by `reward * scale + loc`."""

    in_keys = out_keys = ("reward",)

    def __init__(self, loc: float = 0.0, scale: float = 1.0) -> None:
        if not (math.isfinite(loc) and math.isfinite(scale)):
            raise ValueError(f"loc and scale must be finite, not {loc} and {scale}.")
        self.loc, self.scale = loc, scale

    def forward(self, td: View) -> None:
        td["reward"] = td["reward"] * self.scale + self.loc


def _carried(root: View, key: Key) -> Tensor:
    value = root.entry(key)
    if value is None:
        raise KeyError(
            f"the step's input has no {key!r}. Pass what reset or step_mdp returned, with the "
            "action added, and reset after appending a transform."
        )
    return value
