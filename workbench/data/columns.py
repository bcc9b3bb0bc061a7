"""Find a record's columns by name, and turn their values into text."""

import ast
import json
import math
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

Cells = dict[str, Any]
# Names in order of preference. Those in an inner tuple rank alike, and their columns must agree.
Names = tuple[str | tuple[str, ...], ...]


def find(cells: Cells, names: Names, kind: str = "prompt") -> str | None:
    """The first of ``names``, in any letter case, that is filled in."""
    for tier in _present(tuple(cells), names):
        filled = [key for key in tier if not blank(cells[key])]
        if filled[1:] and any(cells[key] != cells[filled[0]] for key in filled[1:]):
            raise ValueError(
                f"has the columns {filled}, and either could be the {kind}. Rename one, or pass "
                f"{kind}_column=NAME."
            )
        if filled:
            return filled[0]
    return None


@lru_cache(maxsize=256)
def _present(keys: tuple[str, ...], names: Names) -> list[list[str]]:
    tiers = [(name,) if isinstance(name, str) else name for name in names]
    return [found for tier in tiers if (found := [key for key in keys if key.casefold() in tier])]


def with_dotted_names(record: Cells, prefix: str = "") -> Cells:
    """The record's columns, and everything that is nested in them under a name like ``a.b``."""
    cells = {}
    for key, value in record.items():
        cells[f"{prefix}{key}"] = value
        if isinstance(inner := value if prefix else parsed(value), dict):
            cells |= with_dotted_names(inner, f"{prefix}{key}.")
    return cells


def parsed(cell: Any) -> Any:
    """The list or dict that is written out in a table's cell, or else the cell itself."""
    if isinstance(cell, str) and cell.startswith(("[", '{"', "{'")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    if blank(value):
        return ""
    if isinstance(value, float):  # A typed column holds 18 as 18.0.
        return format(Decimal(repr(value)), "f").removesuffix(".0")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value).strip()
