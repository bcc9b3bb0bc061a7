"""Markdown tables of timings."""

from collections import defaultdict
from statistics import geometric_mean
from typing import NamedTuple


class Timing(NamedTuple):
    family: str
    work: str
    side: str
    seconds: float
    peak_mb: float | None = None


def is_ours(side):
    return side.startswith("workbench")


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds / 1e-9)} ns"


def figure(number):
    """Three significant digits, or all of the whole ones."""
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"


def table(header, rows):
    """A Markdown table that also lines up in a terminal."""
    cells = [[cell.replace("|", r"\|") for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def side_by_side(timings):
    """A table for each family, with every side's time as a multiple of workbench's."""
    families = defaultdict(lambda: defaultdict(list))
    for timing in timings:
        families[timing.family][timing.work].append(timing)
    return "\n\n".join(f"{name}\n\n{_family(works)}" for name, works in families.items())


def _family(works):
    rows, ratios = [], defaultdict(list)
    for work, sides in works.items():
        sides = sorted(sides, key=lambda t: (t.side != "workbench", not is_ours(t.side), t.seconds))
        ours = sides[0] if is_ours(sides[0].side) else None
        for timing in sides:
            ratio = ""
            if ours is not None and timing is not ours:
                ratios[timing.side].append(timing.seconds / ours.seconds)
                ratio = f"{figure(timing.seconds / ours.seconds)}×"
            memory = "" if timing.peak_mb is None else f"{timing.peak_mb:,.0f} MB"
            label = work if timing is sides[0] else ""
            rows.append([label, timing.side, duration(timing.seconds), ratio, memory])
    for side, values in ratios.items():
        if len(values) > 1:
            mean = f"{figure(geometric_mean(values))}×"
            rows.append([f"geometric mean of {len(values)}", side, "", mean, ""])
    header = ["Work", "Side", "Median", "Over workbench", "Peak memory"]
    columns = 5 if any(row[-1] for row in rows) else 4
    return table(header[:columns], [row[:columns] for row in rows])
