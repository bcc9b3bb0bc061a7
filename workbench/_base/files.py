"""Writes that a kill cannot leave half done, and reads that say what is wrong."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(finite(data), indent=2) + "\n")


def write_lines(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(finite(row)) + "\n" for row in rows))


def append_line(path: Path, row: Any) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite(row)) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_json(path: Path, newest: int | None = None) -> dict[str, Any]:
    """With ``newest``, the file must have a ``format`` of at most that."""
    data = _parse(path.read_bytes(), str(path))
    if newest is not None and not isinstance(data.get("format"), int):
        raise ValueError(f"{path} was not written by a workbench run. Give the folder of a run.")
    if newest is not None and data["format"] > newest:
        raise ValueError(
            f"{path} has format {data['format']}, but this workbench reads up to {newest}. "
            "Upgrade workbench."
        )
    return data


def read_lines(path: Path) -> list[dict[str, Any]]:
    *whole, _unfinished = path.read_bytes().split(b"\n")
    return [_parse(line, f"Line {n} of {path}") for n, line in enumerate(whole, 1)]


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _parse(raw: bytes, where: str) -> dict[str, Any]:
    try:
        data = json.loads(raw)
    except ValueError as error:
        raise ValueError(f"{where} is damaged ({error}). Restore it from a copy.") from None
    if not isinstance(data, dict):
        raise ValueError(f"{where} is not a JSON object. Restore it from a copy.")
    return data


def finite(data: Any) -> Any:
    """Data as JSON can hold it. NaN and infinity become null, and NumPy's numbers plain ones."""
    if isinstance(data, dict):
        return {key: finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [finite(value) for value in data]
    if isinstance(data, os.PathLike):
        return os.fspath(data)
    data = data.item() if getattr(data, "ndim", None) == 0 else data
    return None if isinstance(data, float) and not math.isfinite(data) else data
