"""Read CSV, TSV and xlsx tables as people save them."""

import datetime
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any

_Rows = Iterator[tuple[str, list[Any]]]
_Records = Iterator[tuple[str, dict[str, Any]]]
_HEADER_WITHIN = 50


def delimited_records(text: str, names: Collection[str]) -> _Records:
    """The rows under the header. The delimiter is the one that makes a header of some line."""
    best = None
    start = 0
    for number, line in enumerate(text[:1_000_000].split("\n")[:_HEADER_WITHIN], 1):
        # With no delimiter in its header ("\0"), a table has one column and its commas are text.
        for delimiter in [d for d in ",\t;|" if d in line] or ["\0"]:
            with suppress(ValueError, StopIteration):
                rank = _header_rank(next(_split(line, delimiter, 0, 1))[1], names)
                if rank and (best is None or rank > best[0]):
                    best = (rank, delimiter, start, number)
        start += len(line) + 1
    if best is None and text.strip():
        raise _no_header(text.strip()[:200].partition("\n")[0], names)
    return _records(_split(text, *best[1:])) if best else iter(())


def workbook_records(path: Path, names: Collection[str]) -> _Records:
    """The rows of the one visible sheet that has a header."""
    try:
        import openpyxl
    except ImportError:
        raise ImportError("xlsx needs openpyxl: pip install 'workbench[data]'.") from None
    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
            raise ValueError(f"this is not an xlsx workbook ({error}). Save it again.") from None
        tables, seen = {}, []
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # Some programs write a wrong size.
            rows = (
                (f"row {i}", [_shown(cell) for cell in row])
                for i, row in enumerate(sheet.iter_rows(), 1)
            )
            top = list(islice(rows, _HEADER_WITHIN))
            seen += [cells for _, cells in top if any(cells)]
            ranks = [_header_rank(cells, names) for _, cells in top]
            if any(ranks):
                tables[sheet.title] = chain(top[ranks.index(max(ranks)) :], rows)
        if len(tables) > 1:
            raise ValueError(f"the sheets {list(tables)} all hold prompts. Save one by itself.")
        if seen and not tables:
            raise _no_header(", ".join(map(str, seen[0]))[:200], names)
        for table in tables.values():
            yield from _records(table, ragged=True)


def _header_rank(cells: list[Any], names: Collection[str]) -> int:
    """0 for no header, 1 for a lone name (which may be a title), and 2 for a name among others."""
    filled = [str(cell).strip().casefold() for cell in cells if cell]
    return min(len(filled), 2) if any(cell in names for cell in filled) else 0


def _no_header(first: str, names: Collection[str]) -> ValueError:
    return ValueError(
        f"no header in the first {_HEADER_WITHIN} lines has a prompt column ({', '.join(names)}); "
        f"line 1 is {first!r}. Add or rename the column, or pass prompt_column=NAME."
    )


def _split(text: str, delimiter: str, position: int, line: int) -> _Rows:
    """Split delimited text into cells.

    The csv module either refuses a space after a closing quote, or else silently drops the quotes
    of ``"Hi" she said`` and lets an unclosed quote swallow the rows below it.
    """
    end = rf"(?P<end>[{delimiter}\n]|\Z)"
    cell = re.compile(
        rf'[ \xa0]*+(?:"(?P<quoted>(?:[^"]++|"")*+)"[ \xa0]*+|(?P<bare>[^{delimiter}\n]*+)){end}'
    )
    cells: list[str] = []
    first = line
    for match in cell.finditer(text, position):
        quoted, bare, ending = match.groups()
        if quoted is not None:
            line += quoted.count("\n")
        elif bare.startswith('"') and bare.count('"') % 2:
            raise ValueError(
                f"line {line} opens a quote that is not closed. Close it, and write a quote "
                'inside a cell as "".'
            )
        cells.append((bare if quoted is None else quoted.replace('""', '"')).strip())
        if ending != delimiter:
            yield f"line {first}", cells
            cells, first, line = [], line + 1, line + 1


def _records(rows: _Rows, ragged: bool = False) -> _Records:
    place, cells = next(rows)
    header = [str(cell).strip() for cell in cells]
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        twice = next(name for name in named if named.count(name) > 1)
        raise ValueError(f"{place} has two columns named {twice!r}. Rename one.")
    first, width = header.index(named[0]), header.index(named[-1]) + 1
    for place, cells in rows:
        filled = [cell for cell in cells if cell != ""]
        if not filled or filled == named:  # An empty row, or the header again.
            continue
        if not ragged and (any(cells[width:]) or len(cells) < width):
            raise ValueError(
                f"{place} has {len(cells) - first} cells, and the header has {width - first}: "
                f"{str(cells)[:200]}. Give it one for each column, with quotes around any cell "
                "that holds the delimiter."
            )
        for cell in filled if ragged else ():
            if isinstance(cell, ValueError):
                raise cell
        yield (
            place,
            {name: cell for name, cell in zip(header, cells, strict=False) if name and cell != ""},
        )


def _shown(cell: Any) -> Any:
    """A cell's value as it was typed, or the error to raise if it turns out to be in the table."""
    value, style = cell.value, cell.number_format or ""
    if cell.data_type == "e":
        return ValueError(f"cell {cell.coordinate} holds the error {value}. Fix its formula.")
    if isinstance(value, datetime.datetime):
        if "y" not in style.lower():
            return ValueError(
                f"cell {cell.coordinate} holds the date {value:%d %B}, which is what Excel makes "
                "of a value such as 1/2. Format the column as Text and type it again."
            )
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.time | datetime.timedelta):
        return str(value).removesuffix("" if "s" in style else ":00")
    if type(value) in (int, float):
        if re.fullmatch("00+", style) and value == int(value):
            return f"{int(value):0{len(style)}d}"
        if "?/" in style:
            return str(Fraction(value).limit_denominator(10_000))
        return f"{value * 100:.12g}%" if style.endswith("%") else value
    if isinstance(value, str):  # Excel writes a carriage return as _x000D_.
        return value.replace("_x000D_", "").replace("\r\n", "\n").strip()
    return "" if value is None else value
