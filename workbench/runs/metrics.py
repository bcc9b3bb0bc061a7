"""The numbers that describe a step. docs/metrics.md explains each."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from workbench.chat.interfaces import Trainable
from workbench.chat.ragged import values
from workbench.objectives.advantages import group_advantages, mean_only
from workbench.objectives.kl import k3


class Clock:
    """Adds up the seconds of a step's phases."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._device = torch.device(device)
        self.restart()

    def restart(self) -> None:
        self._start = time.perf_counter()
        self._phases: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        key = f"seconds/{phase}"
        self._phases[key] = self._phases.get(key, 0.0) + time.perf_counter() - start

    def read(self) -> dict[str, float]:
        return {"seconds": time.perf_counter() - self._start, **self._phases}


def has_spread(batch: TensorDict) -> Tensor:
    """For each episode, whether its group's rewards differ."""
    groups = batch["group"]
    apart = group_advantages(batch["reward"], mean_only, group=groups) != 0
    return torch.isin(groups, groups[apart])


def of_episodes(batch: TensorDict) -> dict[str, Any]:
    """What was sampled. A mean over nothing is ``None``."""
    mask = torch.cat(values(batch, ("masks", "full")))

    def sampled(key: str) -> Tensor:
        return torch.cat(values(batch, (key, "full")))[mask]

    scored = batch["reward"][~batch["reward"].isnan()]
    groups = batch["group"]
    terms = batch.get("rewards", {})
    divergence = (
        k3(sampled("log_probs"), sampled("ref_log_probs")) if "ref_log_probs" in batch else None
    )
    return {
        "reward": _mean(scored),
        "reward_max": float(scored.max()) if len(scored) else None,
        **{f"rewards/{name}": _mean(term) for name, term in terms.items()},
        "kl": 0.0 if divergence is None else _mean(divergence),
        # Without the sampler's own entropies, the mean surprise estimates the same quantity.
        "entropy": _mean(sampled("entropy") if "entropy" in batch else -sampled("log_probs")),
        "response_tokens": int(mask.sum()) / len(batch),
        "truncated": _mean(batch["truncated"]),
        "no_spread": 1 - len(groups[has_spread(batch)].unique()) / len(groups.unique()),
        **({"sampled_tokens": _distinct_draws(batch)} if "branch" in batch else {}),
    }


def _distinct_draws(batch: TensorDict) -> int:
    """How many tokens a branched rollout sampled. One that several rows hold counts once."""
    rows = zip(batch["group"].tolist(), values(batch, ("branch", "full")), strict=True)
    return len({(group, at, n) for group, row in rows for at, n in enumerate(row.tolist()) if n})


def of_updates(updates: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Means over a step's updates, and the gap from before the first."""
    keys = ("loss", "clipped", "grad_norm")
    means = {key: fmean(update[key] for update in updates) for key in keys}
    return means | {"logprob_gap": updates[0]["logprob_gap"]}


@torch.no_grad()
def logprob_gap(batch: TensorDict, policy: Trainable) -> float:
    """The largest difference between the first episode's sampling log-probs and the policy's."""
    if "probe_gap" in batch and batch["policy_version"][0] != policy.version:
        return float(batch["probe_gap"].max())  # The weights that sampled the batch are gone.
    batch = batch[:1]
    tokens, masks = values(batch, ("tokens", "full")), values(batch, ("masks", "full"))
    scored = torch.cat(policy.log_probs(tokens, masks)).cpu()
    return float((scored - torch.cat(values(batch, ("log_probs", "full")))).abs().max())


def staleness(batch: TensorDict, policy: Trainable) -> int:
    """By how many versions the oldest weights that sampled a batch lag behind the policy."""
    return policy.version - int(batch["policy_version"].min())


def _mean(numbers: Tensor) -> float | None:
    mean = numbers.double().nanmean()
    return None if mean.isnan() else float(mean)
