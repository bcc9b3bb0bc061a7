"""Page through the rollouts that a run kept."""

import os
from functools import cache, lru_cache
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from workbench.chat.ragged import has
from workbench.runs.run import Run
from workbench.views.colors import TokenValues
from workbench.views.episodes import Color, flatten, members, read
from workbench.views.interactive import InteractiveView
from workbench.views.page import View, bar, count, ipywidgets, page
from workbench.views.search import FILTERS, SORTS, Entry, entries, find
from workbench.views.tokens import Colouring, as_color, token_view
from workbench.views.tree import show_tree

_NEEDS = {
    "mask": "masks",
    "log_prob": "log_probs",
    "advantage": "masks",
    "entropy": "entropy",
    "kl": "ref_log_probs",
    "teacher_kl": "teacher_kl",
    "tree": "masks",
}
_LISTED = 200


def browse(
    run: Run | TensorDictBase | str | os.PathLike[str],
    color: Colouring = "advantage",
    *,
    step: int = -1,
    sort: str = "latest",
    only: str = "all",
    in_reply: str = "",
    in_prompt: str = "",
    display: bool = True,
) -> View:
    """Browse a run's rollouts: pick a step, a group, a sample and what to colour tokens by.

    To sort, filter or search lists the matches from all of the steps, and opens the first.
    A saved notebook keeps the view as it was last shown.

    Args:
        run: A run, its folder, or a single rollout.
        color: The colouring to start with, as in :func:`show`. The ``"tree"`` tab has
            :func:`show_tree` of all the groups that have the chosen group's prompt.
        step: The step to open at. -1 is the last.
        sort: ``"latest"``, ``"earliest"``, ``"lowest reward"``, ``"highest reward"``,
            ``"longest"`` or ``"shortest"``.
        only: ``"all"``, ``"positive advantage"``, ``"negative advantage"``, ``"cut off"`` or
            ``"not scored"``.
        in_reply: Text to look for in the replies and what follows them, in any case.
        in_prompt: Text to look for in the prompt, in any case.
        display: If False, only return the view.
    """
    for name, value, choices in (("sort", sort, SORTS), ("only", only, FILTERS)):
        if value not in list(choices):
            raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")
    for name, value in (("in_reply", in_reply), ("in_prompt", in_prompt)):
        if not isinstance(value, str):
            raise TypeError(f"{name} must be the text to look for, as a string, not {value!r}.")
    if isinstance(run, str | os.PathLike):
        run = Run.load(run)
    steps = run.rollout_steps if isinstance(run, Run) else [1]
    if not steps:
        raise ValueError(
            "This run has no rollouts to browse. Train it for a step or more. A run on written "
            "data keeps none: see its rows with wb.show(rows, policy=policy)."
        )
    first = steps[step] if -len(steps) <= step < 0 else step
    if first not in steps:
        raise ValueError(f"There is no rollout for step {step}. Choose one of {steps}.")

    @lru_cache(maxsize=4)
    def batch_at(step: int) -> TensorDictBase:
        return flatten(run.rollout(step) if isinstance(run, Run) else run)

    @cache
    def entries_at(step: int) -> list[Entry]:
        return entries(step, batch_at(step))

    def offer(control: Any, labels: list[str], place: int | None) -> None:
        """Change a menu's entries, and go to a place in it. None stays at the same place."""
        place = min((control.index or 0) if place is None else place, len(labels) - 1)
        if list(control.options) != labels:
            control.options = labels
        control.index = place

    def draw(color: Color | TokenValues, match: Entry | None = None) -> View:
        """What the controls choose, after moving them to ``match`` if there is one."""
        slider.value = match.step if match else slider.value
        batch = batch_at(slider.value)
        groups = members(batch)
        labels = [_label(f"{name}", batch["reward"][rows]) for name, rows in groups.items()]
        offer(group, labels, match and [match.row in rows for rows in groups.values()].index(True))
        rows = list(groups.values())[group.index]
        labels = ["all", *(_label(f"#{row}", batch["reward"][row]) for row in rows)]
        offer(sample, labels, match and rows.index(match.row) + 1)
        sample.disabled = color == "tree"
        if color == "tree":
            prompts = [e.ids[: e.start] for e in read(batch, list(range(len(batch))))]
            alike = [row for row, prompt in enumerate(prompts) if prompt == prompts[rows[0]]]
            tree = show_tree(batch[alike], display=False)
            tree.html = page(bar(f"<b>Step {slider.value}</b>")) + tree.html
            return tree
        chosen = [rows[sample.index - 1]] if sample.index else rows
        return token_view(batch, chosen, color, f"Step {slider.value}")

    def search(color: Color | TokenValues) -> View:
        """List the matches and draw the first. Until there is a query, no other step is read."""
        asked = [control.value for control in query]
        listing.layout.display, matches.options = "none", []
        if asked == ["latest", "all", "", ""]:
            return draw(color)
        listing.layout.display, tally.value = None, f"Reading {count(len(steps), 'step')}…"
        every = [entry for step in steps for entry in entries_at(step)]
        found = find(every, *asked)
        among = f"{count(len(every), 'episode')} in {count(len(steps), 'step')}"
        tally.value = f"{len(found):,} of {among}."
        tally.value += f" The first {_LISTED} are listed." * (len(found) > _LISTED)
        if not found:
            return View(*[f"No match among {among}."] * 2)
        matches.options = [(entry.label(asked[2]), entry) for entry in found[:_LISTED]]
        matches.index = 0
        return draw(color, found[0])

    def redraw(change: Any) -> None:
        if busy:  # Refilling a menu reports a change of its own.
            return
        busy.append(change)
        try:
            if change.owner in query:
                view.redraw(lambda: search(colors.value))
                return
            if change.owner in (slider, group, sample):  # So that the match can be chosen again.
                matches.index = None
            view.redraw(lambda: draw(colors.value, matches.value))
        finally:
            busy.clear()

    widgets = ipywidgets()
    busy: list[Any] = []
    snug = {
        "style": {"description_width": "initial"},
        "layout": {"width": "auto", "margin": "2px 16px 2px 0"},
    }
    slider = widgets.SelectionSlider(
        options=steps, value=first, description="Step", continuous_update=False, style=snug["style"]
    )
    group, sample = (widgets.Dropdown(description=name, **snug) for name in ("Group", "Sample"))
    query = [
        widgets.Dropdown(options=list(SORTS), value=sort, description="Sort", **snug),
        widgets.Dropdown(options=list(FILTERS), value=only, description="Only", **snug),
        widgets.Text(in_reply, description="In reply", continuous_update=False, **snug),
        widgets.Text(in_prompt, description="In prompt", continuous_update=False, **snug),
    ]
    tally, matches = widgets.Label(), widgets.Select(rows=6, layout={"width": "auto"})
    listing = widgets.VBox([tally, matches], layout={"max_width": "1000px"})
    opening = search(color := as_color(color))
    offered: list[Any] = [
        name for name, key in _NEEDS.items() if has(batch_at(first), (key, "full"))
    ]
    if isinstance(color, TokenValues):
        offered = [*zip(offered, offered, strict=True), (str(color.name), color)]
    elif color not in offered:  # A column of the user's own.
        offered.append(color)
    colors = widgets.ToggleButtons(options=offered, value=color, style={"button_width": "90px"})
    place = [slider, group, sample, colors]
    for control in (*place, *query, matches):
        control.observe(redraw, "index" if control.has_trait("index") else "value")
    above, below = (widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in (query, place))
    view = InteractiveView(opening, [above, listing, below])
    if display:
        view.display()
    return view


def _label(name: str, rewards: Tensor) -> str:
    mean = rewards.nanmean()
    return name if mean.isnan() else f"{name} ({'mean ' * rewards.ndim}reward {mean:.3g})"
