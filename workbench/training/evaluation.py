"""Accuracy on held-out prompts, with intervals."""

import json
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from workbench._base import random_state
from workbench.chat.history import History
from workbench.chat.interfaces import Generator, Sampling, Trainable
from workbench.chat.policy import ChatPolicy, sampling_with
from workbench.chat.ragged import values
from workbench.chat.rollouts import episodes
from workbench.envs.base import EnvBase
from workbench.envs.chat.game import GameEnv
from workbench.envs.graph.transformed import TransformedEnv
from workbench.training import statistics

# Episodes in one rollout. It bounds memory, and changes no greedy result.
_BATCH = 512


@dataclass(frozen=True)
class Estimate:
    """A mean over prompts, and its 95% interval."""

    value: float
    low: float
    high: float

    def __repr__(self) -> str:
        return f"{self.value:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"


@dataclass(frozen=True)
class Comparison(Estimate):
    """One model's accuracy less another's on the same prompts, with a sign test."""

    better: int
    worse: int
    p_value: float

    def __repr__(self) -> str:
        return (
            f"{self.value:+.1%} (95% interval {self.low:+.1%} to {self.high:+.1%}); better on "
            f"{self.better} prompts, worse on {self.worse}; p = {self.p_value:.2g}"
        )


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """What ``wb.evaluate`` found.

    Attributes:
        prompts: The rows that were asked.
        replies: For each prompt, the last reply of each sample.
        correct: ``[prompts, samples]`` of 1 and 0, and NaN where a sample was not scored.
        reward: The mean reward, without shaping terms.
    """

    prompts: list[Any]
    replies: list[list[str]]
    correct: Tensor
    reward: float

    @property
    def accuracy(self) -> float:
        """The mean over prompts of the share of right samples."""
        return self.pass_at(1).value

    @property
    def low(self) -> float:
        """The lower end of the accuracy's 95% interval."""
        return self.pass_at(1).low

    @property
    def high(self) -> float:
        """The upper end of the accuracy's 95% interval."""
        return self.pass_at(1).high

    def pass_at(self, k: int) -> Estimate:
        """The chance that ``k`` samples hold a right one, over prompts with as many scored."""
        counts = zip((~self.correct.isnan()).sum(1), self.correct.nansum(1), strict=True)
        chances = [statistics.pass_at_k(int(n), int(right), k) for n, right in counts if n >= k > 0]
        if not chances:
            raise ValueError(
                f"pass@{k} needs k from 1 to the number of scored samples a prompt, which is at "
                f"most {self.correct.shape[1]} here. Evaluate with more samples."
            )
        return Estimate(fmean(chances), *statistics.wilson(fmean(chances), len(chances)))

    def compare(self, baseline: "Evaluation") -> Comparison:
        """This accuracy less the baseline's, paired by prompt."""
        if list(map(_key, self.prompts)) != list(map(_key, baseline.prompts)):
            raise ValueError("A paired comparison needs the same prompts, in the same order.")
        gains = self.correct.double().nanmean(1) - baseline.correct.double().nanmean(1)
        gains = gains[~gains.isnan()]
        low, high = statistics.paired_interval(gains)
        better, worse = int((gains > 0).sum()), int((gains < 0).sum())
        mean = float(gains.mean())
        return Comparison(
            mean, min(low, mean), max(high, mean), better, worse, statistics.sign_test(gains)
        )

    def summary(self) -> dict[str, Any]:
        """The figures and the first few replies, as a run's ``summary.json`` has them."""
        examples = [
            {"prompt": _question(row), "reply": replies[0], "correct": bool(right[0] == 1)}
            for row, replies, right in zip(
                self.prompts[:5], self.replies, self.correct, strict=False
            )
        ]
        figures = {name: getattr(self, name) for name in ("accuracy", "low", "high", "reward")}
        return figures | {"prompts": self._scored(), "examples": examples}

    def __repr__(self) -> str:
        return f"Accuracy {self.pass_at(1)} on {self._scored()} prompts"

    def _scored(self) -> int:
        return int((~self.correct.isnan()).any(1).sum())


def evaluate(
    policy: Generator,
    env: EnvBase,
    prompts: Sequence[Any] | None = None,
    *,
    samples: int = 1,
    temperature: float | None = None,
    seed: int = 0,
    warn: bool = True,
    like: ChatPolicy | Trainable | None = None,
) -> Evaluation:
    """Ask a policy held-out prompts, in the training env and with its rewards.

    A sample is right if its reward term named ``correct`` is at least 1, or, where there is no
    such term, if its whole reward is. The policy and the env are left as they were.

    Args:
        policy: The policy to ask, or any ``Generator``.
        env: A ``ChatEnv`` with rewards, or a ``GameEnv``.
        prompts: The held-out rows, which are checked against the env's. By default, the env's own.
            For a game they are seeds, by default 0 to 99.
        samples: Replies to each prompt, for pass@k.
        temperature: By default 0 (greedy) for one sample, and the policy's own for more.
        seed: Seeds the sampling.
        warn: Warn about prompts that occur in training, and rewards that are not right or wrong.
        like: For a generator that is no ``ChatPolicy``, the policy whose settings it has.
    """
    env = TransformedEnv(env) if isinstance(env, GameEnv) else env
    if not isinstance(env, TransformedEnv):
        raise ValueError("This env gives no reward. Use env.append_transform(wb.Reward(function)).")
    held_out = env.without_shaping().with_prompts(
        env.prompts if prompts is None else prompts, samples
    )
    rows = list(held_out.prompts)
    if temperature is None:
        own: Any = policy if like is None or isinstance(policy, ChatPolicy) else like
        temperature = 0.0 if samples == 1 else getattr(own, "temperature", 1.0)
    if warn and prompts is not None:
        asked = set(map(_key, rows))
        if seen := asked.intersection(map(_key, env.prompts)):
            warnings.warn(
                f"{len(seen)} of {len(asked)} evaluation prompts also occur in training, so the "
                "accuracy is not held out. Remove them from one of the two.",
                stacklevel=2,
            )

    scores, rewards, replies = [], [], []
    sampling = Sampling(temperature, torch.Generator().manual_seed(seed))
    with sampling_with(policy, sampling, like) as asked_policy, ExitStack() as afterwards:
        held_out.bind(asked_policy)
        # Evaluating must not change what training goes on to sample.
        afterwards.callback(random_state.restore_globals, random_state.global_states())
        afterwards.callback(env.load_state_dict, env.state_dict())
        for start in range(0, len(rows), size := max(1, _BATCH // samples)):
            part = held_out.with_prompts(rows[start : start + size], group_size=samples)
            batch = episodes(part.rollout(policy=asked_policy))
            scores.append(batch.get(("rewards", "correct"), batch["reward"]))
            rewards.append(batch["reward"])
            replies += values(batch, "response")
    score = torch.cat(scores).view(-1, samples)
    if score.isnan().all():
        raise ValueError("No evaluation prompt was scored: the reward gave None for them all.")
    if warn and not torch.isin(score.nan_to_num(0), torch.tensor([0.0, 1.0])).all():
        warnings.warn(
            "The reward is not just 0 or 1, so accuracy counts rewards of 1 or more. To judge "
            "otherwise, append wb.Reward(function, weight=0, name='correct'), or give "
            "`workbench train` --correct answer.",
            stacklevel=2,
        )
    correct = (score >= 1).float().masked_fill(score.isnan(), torch.nan)
    grouped = [replies[start : start + samples] for start in range(0, len(replies), samples)]
    return Evaluation(rows, grouped, correct, float(torch.cat(rewards).nanmean()))


def _question(row: Any) -> str:
    if row.get("messages") is None:
        return str(row.get("text") or row.get("tokens") or f"The game with seed {row['seed']}")
    return History(row["messages"])[-1].content


def _key(row: Any) -> str:
    """What a row asks, apart from its system message, spacing and letter case."""
    said = [m.get("content") for m in row.get("messages") or () if m["role"] != "system"]
    parts = said or [row.get("text") or row.get("tokens") or row.get("prompt") or row]
    return json.dumps([" ".join(str(part).casefold().split()) for part in parts])
