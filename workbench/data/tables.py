"""Read CSV, TSV and xlsx tables as people save them."""

import datetime
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any

_Rows = Iterator[tuple[str, list[Any]]]
_Records = Iterator[tuple[str, dict[str, Any]]]
_HEADER_WITHIN = 50


@dataclass
class Reading:
    """How one source is read, and the ``doubts`` to tell the user of, one for each topic.

    A table's header is the row that has one of ``names``, unless ``columns`` stands in for it.
    """

    names: Collection[str]
    columns: Sequence[str] | None = None
    encoding: str | None = None
    doubts: dict[str, str] = field(default_factory=dict)


def delimited_records(text: str, reading: Reading) -> _Records:
    """The rows under the header. The delimiter is the one that makes a header of some line."""
    best = None
    start, width = 0, len(reading.columns or ())
    for number, line in enumerate(text[:1_000_000].split("\n")[:_HEADER_WITHIN], 1):
        # With no delimiter in its header ("\0"), a table has one column and its commas are text.
        for delimiter in [d for d in "\t,;|" if d in line and width != 1] or ["\0"]:
            with suppress(ValueError, StopIteration):
                cells = next(_split(line, delimiter, 0, 1, {}))[1]
                rank = _header_rank(cells, reading.names, is_prose=f"{delimiter} " in line)
                if width and len(cells) == width:  # With no header, the first such line decides.
                    best = best or (0, delimiter, 0, 1)
                elif not width and rank and (best is None or rank > best[0]):
                    best = (rank, delimiter, start, number)
        start += len(line) + 1
    if best is None and text.strip():
        raise _no_header(text.strip()[:200].partition("\n")[0], reading)
    if best and text[: best[2]].strip():
        reading.doubts["title"] = f"line {best[3]} is the header, and what is above it is skipped."
    return _records(_split(text, *best[1:], reading.doubts), reading) if best else iter(())


def workbook_records(path: Path, reading: Reading) -> _Records:
    """The rows of the one visible sheet that has a header."""
    try:
        import openpyxl
    except ImportError:
        raise ImportError("xlsx needs openpyxl: pip install openpyxl") from None
    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(file, read_only=True)
        except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
            raise ValueError(f"this is not an xlsx workbook ({error}). Save it again.") from None
        tables, seen = {}, []
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            rows = _sheet_rows(sheet, formulas[sheet.title], reading.doubts)
            top = list(islice(rows, _HEADER_WITHIN))
            seen += [cells for _, cells in top if any(cells)]
            ranks = [_header_rank(cells, reading.names) for _, cells in top]
            if top and (reading.columns or any(ranks)):
                start = 0 if reading.columns else ranks.index(max(ranks))
                tables[sheet.title] = chain(top[start:], rows)
        if len(tables) > 1:
            raise ValueError(f"the sheets {list(tables)} all hold prompts. Save one by itself.")
        if seen and not tables:
            raise _no_header(", ".join(map(str, seen[0]))[:200], reading)
        for table in tables.values():
            yield from _records(table, reading, ragged=True)


def _sheet_rows(sheet: Any, formulas: Any, doubts: dict[str, str]) -> _Rows:
    sheet.reset_dimensions()  # Some programs write a wrong size.
    formulas.reset_dimensions()
    for number, (row, typed) in enumerate(zip(sheet.rows, formulas.rows, strict=True), 1):
        for cell, source in zip(row, typed, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                doubts["formula"] = (
                    f"formulas such as that in cell {cell.coordinate} have no saved value, and are "
                    "read as empty. Open the file in a spreadsheet program and save it."
                )
        yield f"row {number}", [_shown(cell) for cell in row]


def _header_rank(cells: list[Any], names: Collection[str], is_prose: bool = False) -> int:
    """0 for no header. Then come a sentence, a lone name, several names, and an answer column."""
    filled = [str(cell).strip().casefold() for cell in cells if cell]
    if not any(cell in names for cell in filled):
        return 0
    if {"answer", "target", "solution"}.intersection(filled):
        return 4
    return 1 if is_prose else min(len(filled), 2) + 1


def _no_header(first: str, reading: Reading) -> ValueError:
    if reading.columns:
        return ValueError(f"{first!r} does not have one cell for each name in columns=NAMES.")
    return ValueError(
        f"no header in the first {_HEADER_WITHIN} lines has a prompt column "
        f"({', '.join(reading.names)}); line 1 is {first!r}. Pass prompt_column=NAME, or for "
        "texts with labels prompt_template=TEXT, such as 'Positive or negative? {text}'. If the "
        "table has no header, pass columns=NAMES."
    )


def _split(text: str, delimiter: str, position: int, line: int, doubts: dict[str, str]) -> _Rows:
    """Split delimited text into cells.

    The csv module either refuses a space after a closing quote, or else silently drops the quotes
    of ``"Hi" she said`` and lets an unclosed quote swallow the rows below it.
    """
    end = rf"(?P<end>[{delimiter}\n]|\Z)"
    cell = re.compile(
        rf'[ \xa0]*+(?:"(?P<quoted>(?:[^"]++|"")*+)"[ \xa0]*+|(?P<bare>[^{delimiter}\n]*+)){end}'
    )
    border = re.compile(",(?! )" if delimiter == "," else f"[{delimiter}]")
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
            lines = text[position : match.start("end")].split("\n") if line > first else []
            if len(cells) > 1 and {len(border.findall(x)) for x in lines} == {len(cells) - 1}:
                doubts["quote"] = (
                    f"quotes make lines {first} to {line} one row, though each looks like a row. "
                    f"If line {first} opens a quote by mistake, close it."
                )
            yield f"line {first}", cells
            cells, first, line, position = [], line + 1, line + 1, match.end()


def _records(rows: _Rows, reading: Reading, ragged: bool = False) -> _Records:
    place, cells = ("columns=NAMES", list(reading.columns)) if reading.columns else next(rows)
    header = [str(cell).strip() for cell in cells]
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        twice = next(name for name in named if named.count(name) > 1)
        raise ValueError(f"{place} has two columns named {twice!r}. Rename one.")
    first, width = header.index(named[0]), header.index(named[-1]) + 1
    is_first = True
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
        if str(filled[0]).casefold() in reading.names and is_first:
            reading.doubts["header"] = f"{place} looks like a header, but is read as a row."
        is_first = False
        for cell in filled if ragged else ():
            if isinstance(cell, ValueError):
                raise cell
        pairs = zip(header, cells, strict=False)
        yield place, {name: cell for name, cell in pairs if name and cell != ""}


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
