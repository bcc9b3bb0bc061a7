"""Sort, filter and search the episodes of all of a run's steps."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tensordict import TensorDictBase

from workbench.chat.ragged import values
from workbench.views.page import count, visible

_EXCERPT = 70


class Entry(NamedTuple):
    """All that a search needs of an episode. ``reply`` runs from the first reply to the end."""

    step: int
    row: int
    reward: float
    advantage: float
    tokens: int
    truncated: bool
    prompt: str
    reply: str

    def label(self, search: str) -> str:
        """One line for a list, with the part of the reply where ``search`` is found."""
        start = max(self.reply.lower().find(search.lower()) - _EXCERPT // 3, 0)
        excerpt = " ".join(self.reply[start : start + _EXCERPT].split())
        excerpt = "…" * (start > 0) + excerpt + "…" * (start + _EXCERPT < len(self.reply))
        reward = "not scored" if math.isnan(self.reward) else f"reward {self.reward:.3g}"
        facts = f"step {self.step} #{self.row} · {reward} · {count(self.tokens, 'token')}"
        return visible(f"{facts} · {excerpt}")


SORTS: dict[str, Callable[[Entry], float]] = {
    "latest": lambda entry: -entry.step,
    "earliest": lambda entry: entry.step,
    "lowest reward": lambda entry: entry.reward,
    "highest reward": lambda entry: -entry.reward,
    "longest": lambda entry: -entry.tokens,
    "shortest": lambda entry: entry.tokens,
}
FILTERS: dict[str, Callable[[Entry], bool]] = {
    "all": lambda entry: True,
    "positive advantage": lambda entry: entry.advantage > 0,
    "negative advantage": lambda entry: entry.advantage < 0,
    "cut off": lambda entry: entry.truncated,
    "not scored": lambda entry: math.isnan(entry.reward),
}


def entries(step: int, batch: TensorDictBase) -> list[Entry]:
    """An entry for each row of a flattened rollout."""
    rewards, advantages = (batch[key].flatten().tolist() for key in ("reward", "advantage"))
    cut = batch["truncated"].flatten().tolist() if "truncated" in batch else [False] * len(batch)
    columns = (values(batch, (key, "full")) for key in ("text", "offsets", "masks"))
    found = []
    for row, (text, ends, mask) in enumerate(zip(*columns, strict=True)):
        sampled = mask.nonzero().flatten().tolist()
        start = [0, *ends.tolist()][sampled[0]] if sampled else len(text)
        facts = rewards[row], advantages[row], len(sampled), cut[row]
        found.append(Entry(step, row, *facts, text[:start], text[start:]))
    return found


def find(
    among: Iterable[Entry], sort: str, only: str, in_reply: str, in_prompt: str
) -> list[Entry]:
    """The entries that match, in order. Of two equals the later step is first, and NaN is last."""

    def place(entry: Entry) -> tuple[float, int]:
        value = SORTS[sort](entry)
        return math.inf if math.isnan(value) else value, -entry.step

    matches = (
        entry
        for entry in filter(FILTERS[only], among)
        if in_reply.lower() in entry.reply.lower() and in_prompt.lower() in entry.prompt.lower()
    )
    return sorted(matches, key=place)
