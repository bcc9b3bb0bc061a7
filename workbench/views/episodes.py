"""Read a rollout into plain episodes, and say how each quantity is coloured."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise

import torch
from tensordict import TensorDictBase

from workbench.chat.history import Message
from workbench.chat.ragged import has, values
from workbench.chat.rollouts import episodes
from workbench.objectives.advantages import group_advantages
from workbench.objectives.kl import k3
from workbench.views.colors import TokenValues

Color = str  # "mask", "advantage", or a key of an episode's scores.
Rgb = tuple[int, int, int]
BLUE, ORANGE, PURPLE, GREEN = (59, 130, 246), (245, 130, 32), (168, 85, 247), (16, 185, 129)
_NAMES = {"log_probs": "log_prob", "ref_log_probs": "reference"}
_TO_RECORD = {
    "log_prob": "pass policy= with the rows",
    "entropy": "sample with a TransformersWrapper",
    "kl": "append a KLRewardTransform to the env",
    "teacher_kl": "train with DistillTrainer, or pass wb.colors.teacher_kl(policy, teacher)",
}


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
    side: str = ""  # In written data: "chosen" or "rejected" in a pair, and else "reply".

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
    """Maps a value to a colour: ``up`` at ``high``, ``down`` at ``low``, and none nearest 0."""

    label: str
    low: float
    high: float
    up: Rgb = BLUE
    down: Rgb = ORANGE
    strength: float = 0.6

    def shade(self, value: float) -> tuple[Rgb, float]:
        """A colour and its opacity."""
        origin = min(max(self.low, 0), self.high)
        reach = (self.high if value > origin else self.low) - origin
        share = min((value - origin) / reach, 1.0) if reach and not math.isnan(value) else 0.0
        return self.up if value > origin else self.down, self.strength * abs(share) ** 0.7

    def css(self, value: float) -> str:
        (red, green, blue), opacity = self.shade(value)
        return f"rgba({red},{green},{blue},{opacity:.2f})"


def coloured(
    color: Color | TokenValues, batch: TensorDictBase, shown: list[Episode]
) -> tuple[list[Episode], Color, Scale]:
    """The episodes with any new values among their scores, the key of those, and the scale."""
    if not isinstance(color, TokenValues):
        return shown, color, scale_for(color, shown)
    rows, key = color.of(batch), str(color.name)
    key += " (yours)" * (key in ("mask", "advantage", *shown[0].scores))
    shown = [replace(e, scores=e.scores | {key: rows[e.index].tolist()}) for e in shown]
    return shown, key, _fitted(key, _sampled(shown, key), color.low, color.high)


def scale_for(color: Color, shown: list[Episode]) -> Scale:
    """Log-prob and entropy have fixed scales, so that two views can be compared."""
    if color == "mask":
        return Scale("mask", 0, 1, strength=0.27)
    if color == "advantage":
        credits = (e.value(color, i) for e in shown for i, on in enumerate(e.sampled) if on)
        return credit_scale("credit" if shown and "credit" in shown[0].scores else color, credits)
    if any(color not in episode.scores for episode in shown):
        if fix := _TO_RECORD.get(color):
            raise ValueError(f"This rollout has no {color} for each token. To record it, {fix}.")
        names = ", ".join(["mask", "advantage", *shown[0].scores])
        raise ValueError(f"color must be {names} or a wb.TokenValues, not {color!r}.")
    if color in ("kl", "teacher_kl"):
        label = "KL to the reference (k3)" if color == "kl" else "KL to the teacher"
        return Scale(label, 0, max([0.01, *_sampled(shown, color)]), GREEN)
    fixed = {"log_prob": Scale("log-prob", -5, 0), "entropy": Scale("entropy (nats)", 0, 4, PURPLE)}
    return fixed.get(color) or _fitted(color, _sampled(shown, color))


def _sampled(shown: list[Episode], key: str) -> list[float]:
    return [v for e in shown for v in compress(e.scores[key], e.sampled) if math.isfinite(v)]


def _fitted(
    label: str, found: list[float], low: float | None = None, high: float | None = None
) -> Scale:
    """An end that is not given goes to the largest value, and as far on each side that has any."""
    most = max(map(abs, found), default=0) or 1.0
    if low is None:
        low = -most if min(found, default=0) < 0 else 0
        low = low if high is None or low < high else high - most
    if high is None:
        high = most if low == 0 or max(found, default=0) > 0 else 0
        high = high if high > low else low + most
    return Scale(label, low, high)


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
    keys = (key for key, part in batch.items() if isinstance(part, TensorDictBase))
    full = {key: values(batch, (key, "full")) for key in keys if has(batch, (key, "full"))}
    if has(batch, ("history", "full")):
        full["history"] = values(batch, ("history", "full"))
    sides = values(batch, "pair_side") if has(batch, "pair_side") else None
    rows = values(batch, "row") if has(batch, "row") else None
    reasons = {name: values(batch, ("reasons", name)) for name in batch.get("reasons", {}).keys()}  # noqa: SIM118
    found = []
    for i in indices:
        scores = {  # Any column with a real number for each token, such as one of the user's own.
            _NAMES.get(key, key): own.tolist()
            for key, column in full.items()
            if isinstance(own := column[i], torch.Tensor)
            and own.is_floating_point()
            and own.shape == full["tokens"][i].shape
        }
        if "ref_log_probs" in full:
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
            side=str(sides[i]) if sides else "",
        )
        found.append(episode)
    return found
