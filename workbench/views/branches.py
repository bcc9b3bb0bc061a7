"""Episodes as a prefix tree, whose steps are sampled tokens and whole turns of the env."""

import math
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean
from typing import Literal, NamedTuple

from workbench.views.episodes import Episode

STOP = "∎"  # How a stop token is drawn.


class Step(NamedTuple):
    """``text`` is what a reader needs of ``raw``. Episodes share a step if kind and ids match."""

    kind: Literal["token", "env", "end"]
    ids: tuple[int, ...]
    text: str
    raw: str = ""
    credit: float = 0.0


@dataclass(eq=False)
class Branch:
    """Some episodes, each as its reward and its steps, from step ``start`` until they fork."""

    paths: list[tuple[float, list[Step]]]
    start: int = 0
    steps: list[Step] = field(default_factory=list)
    children: list["Branch"] = field(default_factory=list)

    @property
    def reward(self) -> float:
        """The mean among the episodes that were scored."""
        return fmean([reward for reward, _ in self.paths if not math.isnan(reward)] or [math.nan])

    def extend(self) -> None:
        """Take the steps that the episodes share, with their mean credit, and then fork."""
        for column in zip(*(steps[self.start :] for _, steps in self.paths), strict=False):
            if len({step[:2] for step in column}) > 1:
                self.children = fork(self.paths, self.start + len(self.steps))
                break
            # Credits that cancel leave a rounding error, which must not set the colour scale.
            credit = round(fmean(step.credit for step in column), 6) + 0.0
            self.steps.append(column[0]._replace(credit=credit))

    def walk(self) -> list["Branch"]:
        return [self, *(below for child in self.children for below in child.walk())]


def fork(paths: list[tuple[float, list[Step]]], at: int) -> list[Branch]:
    """A branch for each step that is taken at this place, with the commonest first."""
    found: dict[object, Branch] = {}
    for reward, steps in paths:
        found.setdefault(steps[at][:2], Branch([], at)).paths.append((reward, steps))
    return sorted(found.values(), key=lambda branch: -len(branch.paths))


def grow(root: Branch, max_branches: int) -> None:
    """Extend the commonest branches. At each fork, one stub stands for the rest."""
    waiting = [root]
    for _ in range(max_branches):
        if waiting:
            waiting.remove(branch := max(waiting, key=lambda branch: len(branch.paths)))
            branch.extend()
            waiting += branch.children
    for branch in root.walk():
        hidden = [child for child in branch.children if not child.steps]
        if len(hidden) == 1:  # A stub would take as much room.
            hidden[0].extend()
        rest = [path for child in branch.children if not child.steps for path in child.paths]
        branch.children = [child for child in branch.children if child.steps]
        if rest and branch.children:
            stub = Branch(rest, branch.children[0].start, [Step("end", (), "others")])
            branch.children.append(stub)
        elif rest:
            branch.steps.append(Step("end", (), "…"))


def steps_of(episode: Episode) -> list[Step]:
    """The prompt, each sampled token and each turn of the env, and then how the episode ended."""
    written = {message.written for message in episode.messages}
    turns = groupby(episode.messages, lambda message: message.role == "assistant")
    said = [[message.content for message in turn] for own, turn in turns if not own]
    runs = [list(run) for _, run in groupby(range(len(episode.ids)), episode.sampled.__getitem__)]
    steps = [Step("end", (episode.truncated,), "cut off" if episode.truncated else "end")]
    for run in reversed(runs):  # From the end, because a prompt may hold turns of its own.
        pieces = [episode.pieces[i] for i in run]
        if episode.sampled[run[0]]:
            stop = run[-1] if pieces[-1] and "".join(pieces[:-1]) in written else None
            for i, raw in zip(run[::-1], pieces[::-1], strict=True):
                text, credit = STOP if i == stop else raw, episode.value("advantage", i)
                steps.append(Step("token", (episode.ids[i],), text, raw, credit))
        else:
            raw, parts = "".join(pieces), said.pop() if said else []
            parts = parts if run[0] else parts[-1:]
            text = "\n".join(parts) if all(part.strip() in raw for part in parts) else ""
            steps.append(Step("env", tuple(episode.ids[i] for i in run), text or raw, raw))
    return steps[::-1]
