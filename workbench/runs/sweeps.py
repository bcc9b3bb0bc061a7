"""Several runs at once: opening them, and their settings and results as a table."""

import os
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, Literal

from workbench.runs.run import Run, import_pandas

Source = Run | str | os.PathLike[str]
LAST_STEPS = 5


def to_pandas(
    runs: Source | Iterable[Source] | Mapping[str, Source],
    rows: Literal["runs", "steps", "episodes"] = "runs",
) -> Any:
    """Runs as one DataFrame, in which numbers are numbers and what was not measured is NaN.

    Args:
        runs: Runs or run folders, or a dict from a name to each.
        rows: With ``"runs"``, a row has a run's settings, its evaluations as ``before/NAME`` and
            ``after/NAME``, and each metric's mean over the last five steps as ``last/NAME``.
            ``"steps"`` and ``"episodes"`` stack each run's own ``to_pandas``.

    Returns:
        A DataFrame indexed by ``run``: the name, the folder, or else the place in the list.
    """
    pandas = import_pandas()
    if rows not in ("runs", "steps", "episodes"):
        raise ValueError(f"rows must be 'runs', 'steps' or 'episodes', not {rows!r}.")
    loaded = load_runs(runs.values() if isinstance(runs, Mapping) else runs)
    names: list[Any] = [run.path and str(run.path) for run in loaded]
    if isinstance(runs, Mapping):
        names = list(runs)
    elif None in names or len(set(names)) < len(names):
        names = list(range(len(names)))
    if rows != "runs":
        return pandas.concat([run.to_pandas(rows) for run in loaded], keys=names, names=["run"])
    frame = pandas.DataFrame(map(_row, loaded), pandas.Index(names, name="run"))
    return frame.astype({key: float for key in frame if frame[key].isna().all()})


def load_runs(runs: Any) -> list[Run]:
    runs = [runs] if isinstance(runs, Run | str | os.PathLike) else runs
    loaded = [run if isinstance(run, Run) else Run.load(run) for run in runs]
    if not loaded:
        raise ValueError("A list of runs is empty. Give at least one run or run folder.")
    return loaded


def flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names."""
    settings: dict[str, Any] = {}
    for key, value in config.items():
        if key not in ("details", "command"):  # These are for resuming.
            nested = isinstance(value, Mapping)
            settings |= flat(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return settings


def last_mean(run: Run, key: str) -> float | None:
    """A metric's mean over the last few steps at which it was measured."""
    last = list(run.measured(key).values())[-LAST_STEPS:]
    return fmean(last) if last else None


def _row(run: Run) -> dict[str, Any]:
    # A list in a cell could not be grouped by.
    row = {k: tuple(v) if isinstance(v, list) else v for k, v in flat(run.config).items()}
    row |= {"steps_done": len(run.metrics), "finished": run.is_finished}
    first = run.summary.get("before") or run.summary.get("after") or {}
    names = [name for name, value in first.items() if isinstance(value, int | float | None)]
    for when in ("before", "after"):
        row |= {f"{when}/{name}": (run.summary.get(when) or {}).get(name) for name in names}
    keys = dict.fromkeys(key for metrics in run.metrics for key in metrics)
    others = ("step", run.held_out_metric)
    return row | {f"last/{key}": last_mean(run, key) for key in keys if key not in others}
