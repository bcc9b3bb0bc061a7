"""Plots of a run. They are made without pyplot, so the user's backend and figures are untouched."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from workbench.views.page import escape, visible

if TYPE_CHECKING:
    from workbench.runs.run import Run

# These read well on white and on black.
PALETTE = ("#3b82f6", "#f58220", "#10b981", "#a855f7", "#ef4444", "#06b6d4", "#ca8a04", "#ec4899")
INK = "#7c828c"
SHARES = ("accuracy", "train_accuracy", "pair_accuracy", "truncated", "clipped", "no_spread")
Metrics = Sequence[Mapping[str, Any]]


class Plot(Figure):
    """A figure that a notebook displays even if pyplot has never been imported."""

    def _repr_html_(self) -> str:
        return image(self, "A plot")


def learning_curve(run: "Run") -> Figure:
    """Reward by step, beside held-out accuracy before and after with its 95% intervals.

    A run with no reward has its first metric drawn, such as the loss, and its own held-out figure.
    """
    ends = {when: figures for when in ("before", "after") if (figures := run.summary.get(when))}
    key, held_out = main_metric(run.metrics), run.held_out_metric if ends else "accuracy"
    evaluated = series(run.metrics, held_out or "")
    both = bool(ends or evaluated[0])
    figure = Plot(figsize=(9 if both else 6, 3.2), dpi=130, layout="constrained")
    grid = figure.add_gridspec(1, 1 + both, width_ratios=[3, 2][: 1 + both])
    axes = panel(figure.add_subplot(grid[0]), "Mean reward" if key == "reward" else key, "step")
    curve(axes, *series(run.metrics, key))
    if not series(run.metrics, key)[0]:
        not_measured(axes)
    if not both:
        return figure
    name = next(iter(next(iter(ends.values()), ["accuracy"])))
    has_intervals = name == "accuracy" and all("low" in figures for figures in ends.values())
    title = f"Held-out {name.removeprefix('eval_').removeprefix('held_out_')}"
    axes = panel(
        figure.add_subplot(grid[1]), title + ", with 95% intervals" * has_intervals, "step"
    )
    last = run.metrics[-1]["step"] if run.metrics else 1
    axes.plot(*evaluated, "o-", color=PALETTE[2], markersize=3, linewidth=1, alpha=0.6)
    for when, result in ends.items():
        step, side = (0, 1) if when == "before" else (last, -1)
        if (value := result[name]) is None:
            continue
        errors = None
        if has_intervals:
            errors = [[max(value - result["low"], 0)], [max(result["high"] - value, 0)]]
        axes.errorbar([step], [value], errors, fmt="o", color=PALETTE[2], capsize=4, clip_on=False)
        axes.annotate(
            f"{when} {value:{'.0%' if name in SHARES else '.3g'}}",
            (step, value),
            (9 * side, 0),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
            color=INK,
            weight="bold",
        )
    axes.set_xlim(-0.08 * last, 1.08 * last)
    if name in SHARES:
        axes.set_ylim(0, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def main_metric(metrics: Metrics) -> str:
    """The reward if there is one, and else the first figure that the algorithm returns."""
    keys = [key for row in metrics[:1] for key in row if key != "step"]
    return keys[0] if keys and "reward" not in keys else "reward"


def not_measured(axes: Axes) -> None:
    axes.text(0.5, 0.5, "not measured", color=INK, ha="center", transform=axes.transAxes)
    axes.set_yticks([])


def series(metrics: Metrics, key: str) -> tuple[list[int], list[float]]:
    """The steps at which ``key`` has a finite value, and the values."""
    rows = [
        row for row in metrics if isinstance(row.get(key), int | float) and math.isfinite(row[key])
    ]
    return [row["step"] for row in rows], [row[key] for row in rows]


def panel(axes: Axes, title: str, xlabel: str = "") -> Axes:
    """Give axes the look that all of the plots share."""
    axes.set_title(literal(title), loc="left", fontsize=10, color=INK, weight="bold")
    axes.set_xlabel(xlabel, color=INK, fontsize=9)
    axes.set_facecolor("none")
    axes.spines[:].set_visible(False)
    axes.tick_params(colors=INK, labelsize=8.5, length=0)
    axes.yaxis.get_offset_text().set(color=INK, fontsize=8)
    axes.grid(axis="y", color=INK, alpha=0.25, linewidth=0.6)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return axes


def curve(
    axes: Axes, steps: list[int], values: list[float], color: str = PALETTE[0], label: str = ""
) -> None:
    """Draw a line. A long one is drawn faintly, under its moving average."""
    reach = len(values) // 16
    if reach:
        axes.plot(steps, values, color=color, linewidth=0.9, alpha=0.35)
        windows = (values[max(i - reach, 0) : i + reach + 1] for i in range(len(values)))
        values = [sum(window) / len(window) for window in windows]
    axes.plot(
        steps, values, "-" if reach else ".-", color=color, linewidth=1.8, label=literal(label)
    )


def literal(text: str) -> str:
    """A label that matplotlib neither reads as mathematics nor hides for its underscore."""
    return (" " if text.startswith("_") else "") + visible(text).replace("$", r"\$")


def image(figure: Figure, description: str) -> str:
    """The figure as an ``<img>`` with no background, for light and dark pages."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=150, transparent=True)
    data, width = base64.b64encode(png.getvalue()).decode(), round(figure.get_figwidth() * 96)
    return f'<img alt="{escape(description)}" width="{width}" src="data:image/png;base64,{data}">'
