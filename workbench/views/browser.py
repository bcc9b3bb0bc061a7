"""Page through the rollouts that a run kept."""

import os
from functools import lru_cache
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from workbench.chat.ragged import has
from workbench.runs.run import Run
from workbench.views.colors import TokenValues
from workbench.views.episodes import Color, flatten, members, read
from workbench.views.page import View, escape, ipywidgets, page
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


def browse(
    run: Run | TensorDictBase | str | os.PathLike[str],
    color: Colouring = "advantage",
    *,
    step: int = -1,
    display: bool = True,
) -> View:
    """Browse a run's rollouts: pick a step, a group, a sample and what to colour tokens by.

    The static form is the first group of the step at which it opens.

    Args:
        run: A run, its folder, or a single rollout.
        color: The colouring to start with, as in :func:`show`. The ``"tree"`` tab has
            :func:`show_tree` of all the groups that have the chosen group's prompt.
        step: The step to open at. -1 is the last.
        display: If False, only return the view.
    """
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

    def offer(control: Any, labels: list[str]) -> None:
        """Change a menu's entries, and stay at the same place in it."""
        place = min(control.index or 0, len(labels) - 1)
        if list(control.options) != labels:
            control.options = labels
        control.index = place

    def draw(color: Color | TokenValues) -> View:
        batch = batch_at(steps[slider.index])
        groups = members(batch)
        offer(group, [_label(f"{name}", batch["reward"][rows]) for name, rows in groups.items()])
        rows = list(groups.values())[group.index]
        offer(sample, ["all", *(_label(f"#{row}", batch["reward"][row]) for row in rows)])
        sample.disabled = color == "tree"
        if color == "tree":
            prompts = [e.ids[: e.start] for e in read(batch, list(range(len(batch))))]
            alike = [row for row, prompt in enumerate(prompts) if prompt == prompts[rows[0]]]
            return show_tree(batch[alike], display=False)
        chosen = [rows[sample.index - 1]] if sample.index else rows
        return token_view(batch, chosen, color, f"Step {steps[slider.index]}")

    def redraw(change: Any) -> None:
        if busy:  # Refilling a menu reports a change of its own.
            return
        busy.append(change)
        try:
            output.value = draw(colors.value).html
        except (OSError, KeyError, ValueError) as error:  # A widget's errors reach no cell.
            output.value = page(f'<div class="fault">{escape(error)}</div>')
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
    opening = draw(color := as_color(color))
    offered: list[Any] = [
        name for name, key in _NEEDS.items() if has(batch_at(first), (key, "full"))
    ]
    if isinstance(color, TokenValues):
        offered = [*zip(offered, offered, strict=True), (str(color.name), color)]
    elif color not in offered:  # A column of the user's own.
        offered.append(color)
    colors = widgets.ToggleButtons(options=offered, value=color, style={"button_width": "90px"})
    output = widgets.HTML(opening.html)
    controls = [slider, group, sample, colors]
    for control in controls:
        control.observe(redraw, "index")
    bar = widgets.HBox(controls, layout={"flex_flow": "row wrap"})
    opening.widget = widgets.VBox([bar, output])
    if display:
        opening.display()
    return opening


def _label(name: str, rewards: Tensor) -> str:
    mean = rewards.nanmean()
    return name if mean.isnan() else f"{name} ({'mean ' * rewards.ndim}reward {mean:.3g})"
