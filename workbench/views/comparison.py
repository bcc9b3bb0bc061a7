"""Compare runs: curves with bands over seeds, and the settings that differ."""

import os
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from workbench.runs.run import Run
from workbench.views.curves import INK, PALETTE, Plot, image, literal, panel
from workbench.views.page import View, table, visible
from workbench.views.run import SHARES, TITLES, flat, panels, values_of

_Source = Run | str | os.PathLike[str]
# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = (
    *("seed", "format", "versions", "device", "threads", "token_budget"),
    *("checkpoint_every", "keep_checkpoints", "keep_best"),
)
_USUAL = ("reward", "entropy", "response_tokens")
_NOTE = "Lines are means over seeds. Bands and brackets go from the lowest seed to the highest."


class Comparison(View):
    """A view that also has the plot as ``figure``, and the table as ``rows``, a dict each."""

    def __init__(self, figure: Figure, rows: list[dict[str, str]]) -> None:
        cells = [list(rows[0]), *(list(row.values()) for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        text = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
        plot = image(figure, "Metrics by step, for each experiment")
        super().__init__(
            f'{plot}{table(cells[0], cells[1:])}<div class="dim">{_NOTE}</div>', visible(text)
        )
        self.figure, self.rows = figure, rows


def compare(
    runs: Iterable[_Source] | Mapping[str, _Source | Iterable[_Source]],
    metrics: str | Sequence[str] = _USUAL,
    *,
    display: bool = True,
) -> Comparison:
    """Plot runs against each other, with a table of their results and the settings that differ.

    Args:
        runs: Runs or run folders. Those that differ only in their seed make one experiment, drawn
            as a mean with a band from the lowest to the highest. To name and group them yourself,
            pass a dict from each name to its runs.
        metrics: What to plot: any keys of ``run.metrics``.
        display: If False, only return the view.

    Returns:
        The view, with the plot as ``figure`` and the table as ``rows``.
    """
    named = (
        {str(k): _load(v) for k, v in runs.items()}
        if isinstance(runs, Mapping)
        else _by_settings(_load(runs))
    )
    keys = [metrics] if isinstance(metrics, str) else list(metrics)
    if not named or not keys:
        raise ValueError("There is nothing to compare. Give at least one run and one metric.")
    every = [run for group in named.values() for run in group]
    rows_seen = [row for run in every for row in (*run.metrics, *map(_first, run.summary.values()))]
    known = sorted({key for row in rows_seen for key in row} | {"accuracy"})
    if metrics is _USUAL and not set(keys) <= set(known):
        keys = list(panels(every[0]))[:3] or keys
    if unknown := [key for key in keys if key not in known]:
        raise ValueError(f"No run has the metric {unknown[0]!r}. Choose from {known}.")
    differing = [key for key in _differing([_settings(run) for run in every]) if key != "seed"]
    rows, main = [], "reward" if "reward" in known else keys[0]
    for name, group in named.items():
        row = {"experiment": name, "seeds": ", ".join(str(run.config.get("seed")) for run in group)}
        for key in differing:
            row[key] = ", ".join(dict.fromkeys(_short(_settings(run).get(key)) for run in group))
        rewards = [list(values_of(run, main).values())[-5:] for run in group]
        row[f"{main}, last 5 steps"] = _spread([fmean(last) for last in rewards if last], ".3g")
        for when in ("before", "after"):
            for key in dict.fromkeys(k for r in every for k in _first(r.summary[when])):
                scores = [r.summary[when][key] for r in group if key in (r.summary[when] or ())]
                row[f"{key} {when}"] = _spread(scores, ".1%" if key in SHARES else ".3g")
        rows.append(row)
    view = Comparison(_figure(named, keys), rows)
    if display:
        view.display()
    return view


def _load(runs: Any) -> list[Run]:
    runs = [runs] if isinstance(runs, Run | str | os.PathLike) else runs
    loaded = [run if isinstance(run, Run) else Run.load(run) for run in runs]
    if not loaded:
        raise ValueError("A list of runs is empty. Give at least one run or run folder.")
    return loaded


def _first(figures: Mapping[str, Any] | None) -> list[str]:
    return list(figures or ())[:1]


def _settings(run: Run, leave_out: Sequence[str] = ()) -> dict[str, Any]:
    settings, done = {k: v for k, v in run.config.items() if k not in leave_out}, len(run.metrics)
    return flat(settings) | {"stopped at": done if done < (run.config.get("steps") or 0) else None}


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one)
    differ = [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]
    # Only a run with a folder has digests of its weights, so a missing one is no difference.
    return [
        key
        for key in differ
        if not key.endswith("_digest") or len({one[key] for one in settings if key in one}) > 1
    ]


def _by_settings(runs: list[Run]) -> dict[str, list[Run]]:
    settings = [_settings(run, leave_out=_INCIDENTAL) for run in runs]
    keys = _differing(settings)
    groups: dict[tuple[str, int], list[Run]] = {}
    labels: dict[str, str] = {}
    for run, own in zip(runs, settings, strict=True):
        identity, repeat = repr([own.get(key) for key in keys]), 0
        labels[identity] = ", ".join(f"{key}={_short(own.get(key))}" for key in keys) or "all runs"
        # The same seed twice means a difference that the settings do not record.
        while any(
            run.config.get("seed") == other.config.get("seed")
            for other in groups.get((identity, repeat), [])
        ):
            repeat += 1
        groups.setdefault((identity, repeat), []).append(run)
    names = [labels[identity] for identity, _ in groups]
    if len(set(names)) < len(names) or max(map(len, names)) > 40:
        names = [f"#{i + 1}" for i in range(len(names))]
    return dict(zip(names, groups.values(), strict=True))


def _short(value: Any) -> str:
    text = "–" if value is None else str(value)
    return text if len(text) <= 40 else f"{text[:8]}…{text[-16:]}"


def _spread(values: list[float], style: str) -> str:
    if len(values) < 2:
        return format(values[0], style) if values else "–"
    return f"{fmean(values):{style}} [{min(values):{style}}, {max(values):{style}}]"


def _figure(named: dict[str, list[Run]], keys: list[str]) -> Figure:
    columns = min(len(keys), 3)
    lines = -(-len(keys) // columns)
    figure = Plot(figsize=(max(3.4 * columns, 6), 2.6 * lines + 0.5), layout="constrained")
    handles = {}
    for index, key in enumerate(keys):
        axes = panel(figure.add_subplot(lines, columns, index + 1), TITLES.get(key, key), "step")
        if key in SHARES:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        for i, (name, group) in enumerate(named.items()):
            curves = [values_of(run, key) for run in group]
            steps = sorted({step for curve in curves for step in curve})
            values = [[curve[step] for curve in curves if step in curve] for step in steps]
            color, style = (
                PALETTE[i % 8],
                ("." if len(steps) < 10 else "") + ("-", "--", ":")[i // 8 % 3],
            )
            axes.fill_between(
                steps,
                [min(v) for v in values],
                [max(v) for v in values],
                color=color,
                alpha=0.18,
                linewidth=0,
            )
            (handles[literal(name)],) = axes.plot(
                steps, [fmean(v) for v in values], style, color=color
            )
    figure.legend(
        handles.values(),
        handles,
        loc="outside lower center",
        ncols=min(len(named), columns + 1),
        frameon=False,
        labelcolor=INK,
        fontsize=9,
    )
    return figure
