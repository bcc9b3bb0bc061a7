"""Read a rollout into plain episodes, and say how each quantity is coloured."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Literal, get_args

import torch
from tensordict import TensorDictBase

from workbench.chat.history import Message
from workbench.chat.ragged import has, values
from workbench.chat.rollouts import episodes
from workbench.objectives.advantages import group_advantages
from workbench.objectives.kl import k3

Color = Literal["mask", "log_prob", "advantage", "entropy", "kl"]
Rgb = tuple[int, int, int]
BLUE, ORANGE, PURPLE, GREEN = (59, 130, 246), (245, 130, 32), (168, 85, 247), (16, 185, 129)


@dataclass(frozen=True)
class Episode:
    """One conversation. ``pieces``, ``ids``, ``sampled`` and each of ``scores`` go by token."""

    index: int
    group: int
    pieces: list[str]
    ids: list[int]
    sampled: list[bool]
    scores: dict[str, list[float]]
    reward: float
    advantage: float
    terms: dict[str, float]
    truncated: bool
    answer: object
    messages: Sequence[Message]
    reasons: dict[str, str]

    @property
    def start(self) -> int:
        """Where the first reply starts."""
        return self.sampled.index(True) if any(self.sampled) else len(self.ids)

    def value(self, color: Color, token: int) -> float:
        if color == "mask":
            return 1.0
        if color == "advantage":
            return self.scores["credit"][token] if "credit" in self.scores else self.advantage
        return self.scores[color][token]


@dataclass(frozen=True)
class Scale:
    """Maps a value to a colour: none at 0, ``up`` at ``high`` and ``down`` at ``low``."""

    label: str
    low: float
    high: float
    up: Rgb = BLUE
    down: Rgb = ORANGE
    strength: float = 0.6

    def shade(self, value: float) -> tuple[Rgb, float]:
        """A colour and its opacity."""
        end = self.high if value > 0 else self.low
        share = min(value / end, 1.0) if end and not math.isnan(value) else 0.0
        return self.up if value > 0 else self.down, self.strength * abs(share) ** 0.7

    def css(self, value: float) -> str:
        (red, green, blue), opacity = self.shade(value)
        return f"rgba({red},{green},{blue},{opacity:.2f})"


def scale_for(color: Color, shown: list[Episode]) -> Scale:
    """Log-prob and entropy have fixed scales, so that two views can be compared."""
    if color not in get_args(Color):
        raise ValueError(f"color must be mask, log_prob, advantage, entropy or kl, not {color!r}.")
    if color in ("entropy", "kl") and any(color not in episode.scores for episode in shown):
        fix = (
            "append a KLRewardTransform to the env"
            if color == "kl"
            else "sample with a TransformersWrapper"
        )
        raise ValueError(f"This rollout has no {color} for each token. To record it, {fix}.")
    if color == "advantage":
        credits = (e.value(color, i) for e in shown for i, on in enumerate(e.sampled) if on)
        return credit_scale("credit" if shown and "credit" in shown[0].scores else color, credits)
    if color == "kl":
        kls = (kl for e in shown for kl in compress(e.scores["kl"], e.sampled))
        return Scale("KL to the reference (k3)", 0, max([0.01, *filter(math.isfinite, kls)]), GREEN)
    return {
        "mask": Scale("mask", 0, 1, strength=0.27),
        "log_prob": Scale("log-prob", -5, 0),
        "entropy": Scale("entropy (nats)", 0, 4, PURPLE),
    }[color]


def credit_scale(label: str, credits: Iterable[float]) -> Scale:
    most = max(filter(math.isfinite, map(abs, credits)), default=0) or 1.0
    return Scale(label, -most, most)


def flatten(rollout: TensorDictBase) -> TensorDictBase:
    """One row an episode, with a group, a reward and an advantage. The input is left as it is."""
    batch: TensorDictBase = episodes(rollout)
    if not batch.batch_size.numel() or not has(batch, ("tokens", "full")):
        raise ValueError("No episode here has ('tokens', 'full') to show. Pass a rollout.")
    batch = batch.copy() if batch.ndim else torch.stack([batch])
    if "advantage" not in batch:
        batch["advantage"] = group_advantages(batch["reward"].flatten(), group=batch["group"])
    return batch


def members(batch: TensorDictBase) -> dict[int, list[int]]:
    """The rows of each group."""
    found: dict[int, list[int]] = {}
    for index, group in enumerate(batch["group"].tolist()):
        found.setdefault(group, []).append(index)
    return found


def read(batch: TensorDictBase, indices: list[int]) -> list[Episode]:
    """The chosen rows of a flattened rollout."""
    keys: tuple[str, ...] = (
        "text",
        "offsets",
        "tokens",
        "masks",
        "log_probs",
        "entropy",
        "ref_log_probs",
    )
    keys += ("credit", "history")
    full = {key: values(batch, (key, "full")) for key in keys if has(batch, (key, "full"))}
    rows = values(batch, "row") if has(batch, "row") else None
    reasons = {name: values(batch, ("reasons", name)) for name in batch.get("reasons", {}).keys()}  # noqa: SIM118
    found = []
    for i in indices:
        scores = {"log_prob": full["log_probs"][i].tolist()}
        scores |= {key: full[key][i].tolist() for key in ("entropy", "credit") if key in full}
        if "ref_log_probs" in full:
            scores["reference"] = full["ref_log_probs"][i].tolist()
            scores["kl"] = k3(full["log_probs"][i], full["ref_log_probs"][i]).tolist()
        ends = [0, *full["offsets"][i].tolist()]
        episode = Episode(
            index=i,
            group=int(batch["group"][i]),
            pieces=[full["text"][i][start:end] for start, end in pairwise(ends)],
            ids=full["tokens"][i].tolist(),
            sampled=full["masks"][i].bool().tolist(),
            scores=scores,
            reward=float(batch["reward"][i]),
            advantage=float(batch["advantage"][i]),
            terms={name: float(term[i]) for name, term in batch.get("rewards", {}).items()},
            truncated="truncated" in batch and bool(batch["truncated"][i]),
            answer=rows[i].get("answer") if rows and rows[i] else None,
            messages=full["history"][i] if "history" in full else (),
            reasons={name: texts[i] for name, texts in reasons.items() if texts[i]},
        )
        found.append(episode)
    return found
