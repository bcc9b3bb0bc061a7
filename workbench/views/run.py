"""A run at a glance: its metrics as plots, what is wrong with it, and its settings."""

from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from workbench.runs.sweeps import flat
from workbench.views.curves import (
    INK,
    PALETTE,
    SHARES,
    Metrics,
    Plot,
    curve,
    image,
    literal,
    not_measured,
    panel,
    series,
)
from workbench.views.page import bar, count, escape, page, table

if TYPE_CHECKING:
    from workbench.runs.run import Run

TITLES = {
    "reward": "Reward",
    "accuracy": "Held-out accuracy",
    "kl": "KL to the reference",
    "entropy": "Entropy (nats)",
    "response_tokens": "Reply length (tokens)",
    "truncated": "Replies cut off",
    "clipped": "Tokens clipped",
    "no_spread": "Groups with no spread",
    "seconds": "Seconds per step",
}


def run_html(run: "Run") -> str:
    """The run as a notebook shows it."""
    settings = table(("setting", "value"), flat(run.config).items())
    return page(f"{overview(run)}<details><summary>Settings</summary>{settings}</details>")


def overview(run: "Run") -> str:
    """The headline, the plots and the diagnosis."""
    first, *rest = headline(run)
    plots = (
        image(metrics_figure(run), "The run's metrics by step")
        if run.metrics and panels(run)
        else ""
    )
    faults = "".join(
        f'<div class="fault"><b>{escape(fault.name)}</b>&ensp;{escape(fault)}</div>'
        for fault in run.diagnose()
    )
    return bar(f"<b>{first}</b>", *map(escape, rest)) + plots + faults


def headline(run: "Run") -> list[str]:
    facts = [count(len(run.metrics), "step")]
    for key in list(panels(run))[:1]:
        facts += [f"last {key} {value:.3g}" for value in series(run.metrics, key)[1][-1:]]
    for when in ("before", "after"):
        if score := run.summary.get(when):
            name, value = next(iter(score.items()))
            style = ".1%" if name == "accuracy" else ".3g"
            facts.append(f"{name} {when} {'not measured' if value is None else f'{value:{style}}'}")
            if name == "accuracy" and "low" in score:
                facts[-1] += f" ({score['low']:.1%} to {score['high']:.1%})"
    return facts


def panels(run: "Run") -> dict[str, str]:
    """What to plot, with the titles: GRPO's nine metrics, or the first twelve of another run."""
    if run.metrics and {"reward", "response_tokens"} <= (first := run.metrics[0]).keys():
        others = {"teacher_kl": "KL to the teacher"} if "teacher_kl" in first else {}
        key = run.held_out_metric or "accuracy"
        return TITLES | others | ({} if key in TITLES else {key: key})
    keys = dict.fromkeys(key for row in run.metrics for key in row)
    shown = [key for key in keys if key not in ("step", "episodes") and "seconds/" not in key]
    if (held_out := run.held_out_metric) and held_out not in shown[:12]:
        shown = [*shown[:11], held_out]
    return {key: TITLES[key] if key == "seconds" else key for key in shown[:12]}


def metrics_figure(run: "Run") -> Figure:
    titles = panels(run)
    rows = -(-len(titles) // 3)
    height = 1.85 * rows + 0.25 + 0.2 * (rows == 1)
    # Fixed margins: a layout engine would double the time that a live redraw takes.
    figure = Plot(figsize=(10, height))
    margins = {
        "left": 0.05,
        "right": 0.99,
        "top": 1 - 0.29 / height,
        "bottom": 0.435 / height,
        "hspace": 0.5,
        "wspace": 0.22,
    }
    grid = figure.add_gridspec(rows, 3, **margins)
    last = run.metrics[-1]["step"]
    for index, (key, title) in enumerate(titles.items()):
        axes = figure.add_subplot(grid[index])
        lowest = index >= len(titles) - 3
        panel(axes, title, "step" if lowest else "").set_xlim(-0.02 * last, 1.02 * last)
        points = run.measured(key)
        if not points:
            not_measured(axes)
        elif key == "seconds":
            _time(axes, run.metrics)
        else:
            terms = _parts(run.metrics, "rewards/") if key == "reward" else []
            curve(axes, list(points), list(points.values()), label="total")
            for i, name in enumerate(terms if len(terms) > 1 else []):
                curve(axes, *series(run.metrics, f"rewards/{name}"), PALETTE[1 + i % 7], name)
            if len(terms) > 1:
                _key(axes, len(terms) + 1)
            elif key in SHARES:
                top = max(0.05, 1.05 * max(points.values())) if key == "clipped" else 1.04
                axes.set_ylim(-0.03 * top, top)
                axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            elif not any(points.values()):
                axes.set_ylim(-0.03, 1.04)
    return figure


def _parts(metrics: Metrics, prefix: str) -> list[str]:
    keys = dict.fromkeys(key for row in metrics for key in row if key.startswith(prefix))
    return [key.removeprefix(prefix) for key in keys]


def _time(axes: Axes, metrics: Metrics) -> None:
    """Each step's seconds, stacked by phase."""
    layers = {
        name: [row.get(f"seconds/{name}") or 0.0 for row in metrics]
        for name in _parts(metrics, "seconds/")
    }
    layers["other"] = [
        max((row.get("seconds") or 0.0) - sum(parts), 0.0)
        for row, *parts in zip(metrics, *layers.values(), strict=True)
    ]
    edges = [metrics[0]["step"] - 1, *(row["step"] for row in metrics)]
    heights = [[layer[0], *layer] for layer in layers.values()]
    colors = [*(PALETTE * len(layers))[: len(layers) - 1], INK]
    axes.stackplot(
        edges,
        *heights,
        labels=map(literal, layers),
        colors=colors,
        step="pre",
        alpha=0.8,
        linewidth=0,
    )
    _key(axes, len(layers))


def _key(axes: Axes, entries: int) -> None:
    """A legend, in room that is made for it above the lines."""
    low, high = axes.get_ylim()
    axes.set_ylim(low, high + (high - low) * 0.24 * -(-entries // 3))
    axes.legend(
        loc="upper left", ncols=3, frameon=False, fontsize=7.5, labelcolor=INK,
        handlelength=0.9, handletextpad=0.4, columnspacing=0.9, borderaxespad=0, labelspacing=0.2,
    )  # fmt: skip
