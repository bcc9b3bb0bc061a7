"""A transform graph as a picture: who waits for whom, and when each ran."""

from itertools import count

from workbench.envs.graph.schedule import Node, TransformGraph
from workbench.envs.records import path
from workbench.views.page import escape, page

_WIDTH, _HEIGHT, _GAP_X, _GAP_Y = 216, 62, 40, 12
_COLOUR = "#4c8fe0"


def _direct(nodes: list[Node]) -> list[list[int]]:
    """Each node's parents, without those that it already waits for through another."""
    ancestors: list[set[int]] = []
    parents = []
    for node in nodes:
        indirect = set().union(*(ancestors[j] for j in node.after))
        parents.append([j for j in node.after if j not in indirect])
        ancestors.append(indirect | set(node.after))
    return parents


def _places(parents: list[list[int]]) -> dict[int, tuple[int, int]]:
    """A column and a row for each node. A row stays clear while an edge runs along it."""
    columns: list[int] = []
    for own in parents:
        columns.append(max((columns[j] + 1 for j in own), default=0))
    places: dict[int, tuple[int, int]] = {}
    for column in range(max(columns) + 1):
        passing = [j for i, own in enumerate(parents) if columns[i] > column for j in own]
        taken = {places[j][1] for j in passing if j in places}
        for i in (i for i, own in enumerate(columns) if own == column):
            rows = [places[j][1] for j in parents[i]] or [0]
            row = next(row for row in count(sum(rows) // len(rows)) if row not in taken)
            places[i] = column, row
            taken.add(row)
    return places


def _time(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.{1 if seconds * scale < 10 else 0}f} {unit}"


def _cut(text: str, most: int) -> str:
    return escape(text if len(text) <= most else text[: most - 1] + "…")


def _box(node: Node, total: float | None) -> str:
    reads, writes = (
        ", ".join(".".join(path(key)) for key in keys) or "nothing"
        for keys in ([*node.access.reads, *node.root_access.reads], node.access.writes)
    )
    tip = escape(f"{node.transform}\nreads {reads}\nwrites {writes}")
    note = f"→ {writes}" if node.access.writes or not node.inverse_access else "inverse only"
    parts = [
        f'<title>{tip}</title><rect width="{_WIDTH}" height="{_HEIGHT}" rx="8" fill="#8881" '
        f'stroke="#8887"/><text x="10" y="20" font-weight="600">{_cut(str(node.transform), 24)}'
        f'</text><text x="10" y="37" font-size="11" opacity=".7">{_cut(note, 33)}</text>'
    ]
    if total and node.seconds is not None:
        track = _WIDTH - 72
        left, length = node.started / total * track, max(2.0, node.seconds / total * track)
        parts.append(
            f'<rect x="10" y="46" width="{track}" height="6" rx="3" fill="#8883"/>'
            f'<rect x="{10 + min(left, track - length):.1f}" y="46" width="{length:.1f}" '
            f'height="6" rx="3" fill="{_COLOUR}"/><text x="{_WIDTH - 10}" y="53" font-size="11" '
            f'text-anchor="end">{_time(node.seconds)}</text>'
        )
    return "".join(parts)


def graph_html(graph: TransformGraph) -> str:
    """An SVG of the graph. Hovering shows a node's keys, or the reason for an edge."""
    nodes = graph.nodes
    if not nodes:
        return page('<div class="dim">No transforms</div>')
    parents = _direct(nodes)
    corners = {
        i: (1 + column * (_WIDTH + _GAP_X), 1 + row * (_HEIGHT + _GAP_Y))
        for i, (column, row) in _places(parents).items()
    }
    shapes = []
    for i, (x, y) in corners.items():
        end, bend = y + _HEIGHT / 2, x - _GAP_X / 2
        for j in parents[i]:
            start = corners[j][1] + _HEIGHT / 2
            shapes.append(
                f'<path d="M{corners[j][0] + _WIDTH} {start}H{x - _GAP_X}C{bend} {start} '
                f'{bend - 6} {end} {x - 6} {end}H{x - 1}m-6 -4l6 4l-6 4" fill="none" '
                f'stroke="#888" stroke-width="1.5">'
                f"<title>{escape(nodes[i].after[j])}</title></path>"
            )
        shapes.append(f'<g transform="translate({x} {y})">{_box(nodes[i], graph.seconds)}</g>')
    width = max(x for x, _ in corners.values()) + _WIDTH + 1
    height = max(y for _, y in corners.values()) + _HEIGHT + 1
    caption = "Take a step to see the time of each transform."
    if graph.seconds is not None:
        work = sum(node.seconds or 0 for node in nodes)
        caption = (
            f"The last step took {_time(graph.seconds)}, for {_time(work)} of work. "
            "Each bar shows when a transform ran within it."
        )
    listed = "".join(
        f"<li>{escape(_in_words(nodes, i, own))}</li>" for i, own in enumerate(parents)
    )
    # An untrusted notebook removes the SVG's tags, and then the list shows in its place.
    return page(
        f'<div class="drawn" style="display:none"><svg width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" aria-label="Transform graph" '
        f'fill="currentColor" style="max-width:none">{"".join(shapes)}</svg></div>'
        f'<ol class="instead">{listed}</ol><div class="dim">{caption}</div>'
    )


def _in_words(nodes: list[Node], index: int, parents: list[int]) -> str:
    node, after = nodes[index], " and ".join(str(parent + 1) for parent in parents)
    time = "" if node.seconds is None else f": {_time(node.seconds)}"
    return f"{node.transform}{f', after {after}' * bool(after)}{time}"
