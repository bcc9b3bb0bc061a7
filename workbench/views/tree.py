"""The tree view: where episodes fork, and which choice earned the reward."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from tensordict import TensorDictBase
from torch import Tensor

from workbench._base.arguments import as_count
from workbench.chat.ragged import column, has, values
from workbench.objectives.credit import Credit, by_episode, by_tree, by_turn, checked
from workbench.views.branches import STOP, Branch, Step, fork, grow, steps_of
from workbench.views.episodes import Scale, credit_scale, flatten, members, read
from workbench.views.page import View, count, escape, visible
from workbench.views.tokens import legend, painted

_CREDITS: dict[str, Credit] = {"episode": by_episode, "turn": by_turn, "tree": by_tree}
_KEY = """<span class="bare">· Key:</span> <span class="dim">episodes</span>
<span class="said"><b>sampled</b> <q>the env</q></span>
<small style="--fill:60%">mean reward</small> <span class="bare">·</span>"""
_ACROSS = 1250  # A tree that is wider than this many pixels is drawn as an outline.


def show_tree(
    batch: TensorDictBase,
    credit: str | Credit | Sequence[Tensor] | None = None,
    *,
    group: int | None = None,
    max_trees: int = 4,
    max_branches: int = 40,
    max_tokens: int = 60,
    display: bool = True,
) -> View:
    """Show episodes as a tree for each prompt, in which the tokens that they share appear once.

    Each branch has its number of episodes and their mean reward. A sampled token is coloured by
    its mean credit in those episodes. Groups that have the same prompt make one tree.

    Args:
        batch: A rollout or its episodes.
        credit: ``"episode"``, ``"turn"``, ``"tree"``, a function like those in ``wb.credit``, or
            what one returns. The default is the credit that the batch holds, or else ``"tree"``.
        group: The only group to show. Credit still comes from the whole batch.
        max_trees: The most prompts to show.
        max_branches: How many of a tree's commonest branches to draw. A fork's others share a row.
        max_tokens: The most tokens in a branch. A longer one loses its middle.
        display: If False, only return the view.
    """
    max_trees, max_tokens = as_count(max_trees, "max_trees"), as_count(max_tokens, "max_tokens")
    max_branches = as_count(max_branches, "max_branches")
    batch = flatten(batch)
    groups = members(batch)
    if group is not None and group not in groups:
        raise ValueError(f"There is no group {group!r}. Choose one of {list(groups)}.")
    if credit is None:
        credit = values(batch, ("credit", "full")) if has(batch, ("credit", "full")) else "tree"
    label = f"{credit} credit" if isinstance(credit, str) else "credit"
    if isinstance(credit, str):
        if credit not in _CREDITS:
            raise ValueError(f"credit must be episode, turn or tree, not {credit!r}.")
        credit = _CREDITS[credit]
    credit = credit(batch) if callable(credit) else credit
    batch["credit", "full"] = column(checked(credit, values(batch, ("masks", "full"))))
    rows = list(range(len(batch))) if group is None else groups[group]
    roots = fork([(episode.reward, steps_of(episode)) for episode in read(batch, rows)], 0)
    title = f"{count(len(rows), 'episode')}, {count(len(roots), 'prompt')}"
    note = f"Showing {max_trees} of {len(roots)} prompts. Raise max_trees, or choose a group."
    note, roots = note * (len(roots) > max_trees), roots[:max_trees]
    for root in roots:
        grow(root, max_branches)
    branches = [branch for root in roots for branch in root.walk()]
    scale = credit_scale(label, (step.credit for branch in branches for step in branch.steps))
    ends = [0, *filter(math.isfinite, batch["reward"].flatten().tolist())]
    rewards = min(ends), max(ends) - min(ends) or 1
    body = f'<div class="bar"><b>{title}</b> <span class="node">{_KEY}</span> '
    body += f"{legend('advantage', scale)}</div>"
    plain, ansi = [title], [title]
    for root in roots:
        prompt, layout = root.steps.pop(0), "across" if _width(root) <= _ACROSS else "down"
        asked, whole = _clip(prompt.text, 300), escape(_clip(prompt.raw, 4000))
        tree = _item(root, len(root.paths), 0, scale, rewards, max_tokens)
        body += f'<div class="card"><details class="prompt"><summary>{escape(asked)}</summary>'
        body += f'<div class="text">{whole}</div></details>'
        body += f'<ul class="tree {layout}">{tree}</ul></div>'
        for lines, shade in ((plain, None), (ansi, scale)):
            lines += ["", visible(asked), *_rows(root, shade, max_tokens)]
    text, coloured = ("\n".join([*lines, note]).strip() for lines in (plain, ansi))
    view = View(f'{body}<div class="dim">{note}</div>', text, ansi=coloured)
    if display:
        view.display()
    return view


def _figure(reward: float) -> str:
    return format(reward, ".2g" if 0 < abs(reward) < 0.01 else ".2f")


def _clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def _shown(branch: Branch, max_tokens: int) -> list[Step]:
    """The steps to draw, each on one line. An ordinary end goes without saying."""
    steps = branch.steps[:1] + [s for s in branch.steps[1:] if s[:3] != ("end", (False,), "end")]
    if (extra := len(steps) - max_tokens) > 1:
        head = -(-max_tokens * 2 // 3)
        tokens = sum(len(step.ids) for step in steps[head : head + extra])
        steps[head : head + extra] = [Step("end", (), f"… {count(tokens, 'token')} …")]
    return [step._replace(text=_clip(step.text, 160).replace("\n", "↵")) for step in steps]


def _width(branch: Branch) -> int:
    """Roughly how many pixels the longest path takes from left to right."""
    own = sum(len(s.text) * 9 if s.kind == "token" else len(s.text) * 6 + 20 for s in branch.steps)
    return own + 115 + max(map(_width, branch.children), default=0)


def _item(
    branch: Branch, total: int, later: int, scale: Scale, rewards: tuple[float, float], most: int
) -> str:
    """A list item, whose tags say enough with no style sheet. ``later`` episodes pass it by."""
    size, reward, text = len(branch.paths), branch.reward, ""
    is_scored = not math.isnan(reward)
    for step in _shown(branch, most):
        hover, shown = escape(_clip(step.raw, 400)), escape(step.text)
        if step.kind == "token":
            figure = f"{step.credit:+.3g}" if step.credit or is_scored else "not measured"
            hover += f"&#10;id {step.ids[0]}&#10;{scale.label} {figure}"
            fill, kind = f"background-color:{scale.css(step.credit)}", "stop" * (shown == STOP)
            text += f'<b class="{kind}" style="{fill}" title="{hover}">{shown}</b>'
        else:
            text += f'<q title="{hover}">{shown}</q>' if step.kind == "env" else f"<i> {shown} </i>"
    text = f'<span class="dim" title="episodes">{size}×</span> <span class="said">{text}</span> '
    if is_scored:
        fill = f"--fill:{(reward - rewards[0]) / rewards[1]:.0%}"
        text += f'<small style="{fill}" title="mean reward"><span class="bare">reward </span>'
        text += f"{_figure(reward)}</small>"
    items, left = "", size
    for child in branch.children:
        left -= len(child.paths)
        items += _item(child, total, left, scale, rewards, most)
    own, rest = (f"{1 + round(9 * share / total)}px" for share in (size, later))
    below = f"<ul>{items}</ul>" if items else ""
    return f'<li style="--own:{own};--rest:{rest}"><div class="node">{text}</div>{below}</li>'


def _rows(
    branch: Branch, scale: Scale | None, most: int, lead: str = "", indent: str = ""
) -> Iterator[str]:
    """The same for a terminal. Sampled text is in «», and has a colour if there is a scale."""
    parts = [f"{len(branch.paths)}×"]
    parts += [] if math.isnan(branch.reward) else [f"reward {_figure(branch.reward)}"]
    for kind, steps in groupby(_shown(branch, most), lambda step: step.kind):
        text = "".join(painted(s.text, s.credit, scale if kind == "token" else None) for s in steps)
        parts.append({"token": f"«{text}»", "env": text, "end": f"[{text}]"}[kind])
    yield lead + " ".join(parts)
    for child in branch.children:
        elbow, bar = ("└─ ", "   ") if child is branch.children[-1] else ("├─ ", "│  ")
        yield from _rows(child, scale, most, indent + elbow, indent + bar)
