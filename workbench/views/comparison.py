"""Compare runs: curves with bands over seeds, and the settings that differ."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from textwrap import shorten
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from workbench.runs import sweeps
from workbench.runs.run import Run
from workbench.runs.sweeps import Source, flat, load_runs
from workbench.views.curves import (
    INK,
    PALETTE,
    SHARES,
    Plot,
    image,
    literal,
    main_metric,
    not_measured,
    panel,
)
from workbench.views.page import View, table, visible
from workbench.views.run import TITLES, panels

# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = (
    *("seed", "format", "versions", "device", "hardware", "threads", "token_budget"),
    *("checkpoint_every", "keep_checkpoints", "keep_best"),
)
_USUAL = ("reward", "entropy", "response_tokens")
_STOPPED = "stopped at"
_NOTE = "Lines are means over seeds. Bands and brackets go from the lowest seed to the highest."


class Comparison(View):
    """A view that also has the plot as ``figure``, and the table's texts as ``rows``."""

    def __init__(
        self, figure: Figure, rows: list[dict[str, str]], named: dict[str, list[Run]]
    ) -> None:
        cells = [list(rows[0]), *(list(row.values()) for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        text = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
        plot = image(figure, "Metrics by step, for each experiment")
        super().__init__(
            f'{plot}{table(cells[0], cells[1:])}<div class="dim">{_NOTE}</div>', visible(text)
        )
        self.figure, self.rows, self._named = figure, rows, named

    def to_pandas(self) -> Any:
        """``wb.to_pandas`` of the runs, with a column for each one's ``experiment``."""
        frame = sweeps.to_pandas([run for group in self._named.values() for run in group])
        frame.insert(0, "experiment", [name for name, runs in self._named.items() for _ in runs])
        return frame


def compare(
    runs: Iterable[Source] | Mapping[str, Source | Iterable[Source]],
    metrics: str | Sequence[str] = _USUAL,
    *,
    display: bool = True,
) -> Comparison:
    """Plot runs against each other, with a table of their results and the settings that differ.

    Args:
        runs: Runs or run folders. Those that differ only in their seed make one experiment, drawn
            as a mean with a band from the lowest to the highest. To name and group them yourself,
            pass a dict from each name to its runs. A run that was interrupted is always kept apart.
        metrics: What to plot: any keys of ``run.metrics``.
        display: If False, only return the view.

    Returns:
        The view, with the plot as ``figure`` and the table as ``rows``.
    """
    named = _by_name(runs) if isinstance(runs, Mapping) else _by_settings(load_runs(runs))
    keys = [metrics] if isinstance(metrics, str) else list(metrics)
    if not named or not keys:
        raise ValueError("There is nothing to compare. Give at least one run and one metric.")
    every = [run for group in named.values() for run in group]
    held_out = list(dict.fromkeys(key for run in every if (key := run.held_out_metric)))
    known = sorted(
        {key for run in every for row in run.metrics for key in row} | {*held_out, "accuracy"}
    )
    mains = list(dict.fromkeys(main_metric(run.metrics) for run in every if run.metrics))
    if metrics is _USUAL and known != ["accuracy"] and (mains != ["reward"] or {*keys} - {*known}):
        others = [key for key in panels(every[0]) if key in known and key != "accuracy"]
        keys = [key for key in dict.fromkeys([*mains, *held_out, *others]) if key in known][:3]
    if unknown := [key for key in keys if key not in known]:
        raise ValueError(f"No run has the metric {unknown[0]!r}. Choose from {known}.")
    differing = [key for key in _differences(every) if key != "seed"]
    rows = []
    for name, group in named.items():
        row = {
            "experiment": name,
            "seeds": ", ".join(_short(run.config.get("seed")) for run in group),
        }
        for key in differing:
            row[key] = ", ".join(dict.fromkeys(_short(_settings(run).get(key)) for run in group))
        for key in mains:
            means = [sweeps.last_mean(run, key) for run in group]
            row[f"{key}, last {sweeps.LAST_STEPS} steps"] = _spread(means, ".3g")
        for when in ("before", "after"):
            for key in dict.fromkeys(k for r in every for k in _first(r.summary[when])):
                scores = [r.summary[when][key] for r in group if key in (r.summary[when] or ())]
                row[f"{key} {when}"] = _spread(scores, ".1%" if key in SHARES else ".3g")
        rows.append(row)
    view = Comparison(_figure(named, keys), rows, named)
    if display:
        view.display()
    return view


def _first(figures: Mapping[str, Any] | None) -> list[str]:
    return list(figures or ())[:1]


def _settings(run: Run) -> dict[str, Any]:
    """All that may tell a run from another. The run's details come after its own settings."""
    # The user's objects, recorded as digests, may hold counters. Only their code is a setting.
    details = {
        f"details.{key}": value
        for key, value in run.config.get("details", {}).items()
        if key.endswith(".code#") or not key.endswith(("#", "seed", "trained_digest"))
    }
    return flat(run.config) | {_STOPPED: None if run.is_finished else len(run.metrics)} | details


def _differences(runs: list[Run], leave_out: Sequence[str] = ()) -> list[str]:
    """The settings that differ. A detail counts only where no setting tells the runs apart."""
    settings = [_settings(run) for run in runs]
    keys = [key for key in _differing(settings) if not key.startswith("details.")]
    telling = [key for key in keys if key.partition(".")[0] not in _INCIDENTAL]
    alike: dict[str, list[dict[str, Any]]] = {}
    for own in settings:
        alike.setdefault(repr([own.get(key) for key in telling]), []).append(own)
    details = [key for each in alike.values() for key in _differing(each) if key not in keys]
    return [key for key in dict.fromkeys(keys + details) if key.partition(".")[0] not in leave_out]


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one)
    differ = [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]
    # Not every run records each digest or detail, so a missing one is no difference.
    return [
        key
        for key in differ
        if not (key.endswith("_digest") or key.startswith("details."))
        or len({repr(one[key]) for one in settings if key in one}) > 1
    ]


def _by_name(given: Mapping[str, Any]) -> dict[str, list[Run]]:
    named: dict[str, list[Run]] = {}
    for name, runs in given.items():
        for run in load_runs(runs):
            named.setdefault(f"{name}{_mark(run)}", []).append(run)
    return named


def _mark(run: Run) -> str:
    return "" if run.is_finished else f" ({_STOPPED} {len(run.metrics)})"


def _by_settings(runs: list[Run]) -> dict[str, list[Run]]:
    settings, keys = [_settings(run) for run in runs], _differences(runs, _INCIDENTAL)

    def label(key: str, own: dict[str, Any]) -> str:
        if not key.endswith(("_digest", "#")):
            return f"{key.removeprefix('details.')}={_short(own.get(key))}"
        # A digest means nothing to a reader, so each gets a number: "data 1" and "data 2".
        number = list(dict.fromkeys(one.get(key) for one in settings)).index(own.get(key)) + 1
        return f"{key.removeprefix('details.').removesuffix('_digest').rstrip('#')} {number}"

    groups: dict[tuple[str, int], list[Run]] = {}
    labels: dict[str, str] = {}
    for run, own in zip(runs, settings, strict=True):
        identity, repeat = repr([own.get(key) for key in keys]), 0
        labels[identity] = ", ".join(label(key, own) for key in keys if key != _STOPPED)
        # The same seed twice means a difference that the settings do not record.
        while any(
            run.config.get("seed") == other.config.get("seed")
            for other in groups.get((identity, repeat), [])
        ):
            repeat += 1
        groups.setdefault((identity, repeat), []).append(run)
    marks = [_mark(group[0]) for group in groups.values()]
    names = [
        labels[identity] or ("all runs" if len(groups) == 1 else "runs") for identity, _ in groups
    ]
    if len(set(zip(names, marks, strict=True))) < len(names) or max(map(len, names)) > 40:
        names = [f"#{i + 1}" for i in range(len(names))]
    return dict(zip(map(str.__add__, names, marks), groups.values(), strict=True))


def _short(value: Any) -> str:
    text = "–" if value is None else str(value)
    return text if len(text) <= 40 else f"{text[:8]}…{text[-16:]}"


def _spread(found: list[Any], style: str) -> str:
    values = [value for value in found if value is not None]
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
        missing = [n for n, group in named.items() if not any(run.measured(key) for run in group)]
        if len(missing) == len(named):
            not_measured(axes)
        elif missing:
            axes.set_xlabel(literal(f"step\nnot measured: {shorten(', '.join(missing), 40)}"))
        for i, (name, group) in enumerate(named.items()):
            curves = [run.measured(key) for run in group]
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
