"""Read the records of a data file, each with the place that an error should name."""

import codecs
import gzip
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from workbench.data.tables import delimited_records, workbook_records

Records = Iterator[tuple[str, Any]]
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".txt", ".parquet", ".xlsx")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SKIPPED = re.compile(r"(?:[\s,\ufeff\x1a]++|(?://|#)[^\n]*+)*+")


class TypedFloat(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 stays 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text


def file_records(path: Path, names: Collection[str], encoding: str | None) -> Records:
    """Yield ``(place, record)``. A table's header is the row that has one of ``names``."""
    with path.open("rb") as file:
        magic = file.read(4)
        if magic == b"PAR1" or path.suffix.lower() == ".parquet":
            return _parquet_records(path)
        if magic == b"PK\x03\x04" or path.suffix.lower() == ".xlsx":
            return workbook_records(path, names)
        if magic == b"\xd0\xcf\x11\xe0":
            raise ValueError("this is an old or encrypted Excel file. Save it as .xlsx or .csv.")
        data = magic + file.read()
    text = _decode(gzip.decompress(data) if magic[:2] == b"\x1f\x8b" else data, encoding)
    if fence := re.match(r"\s*```\w*(?=\n)", text):  # Pasted from a chat.
        text = text[fence.end() :].rstrip().removesuffix("```")
    if "json" in "".join(path.suffixes[-2:]).lower() or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json_records(text, names)
    return delimited_records(text, names)


def without_nulls(value: Any) -> Any:
    """Undo Arrow's merging of nested keys, which gives each row the others' keys as None."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _decode(data: bytes, encoding: str | None) -> str:
    encoding = encoding or next(
        (name for mark, name in _MARKS.items() if data.startswith(mark)), None
    )
    if encoding is None and b"\0" in data[:4]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        # Windows-1252 reads nearly anything, so rule out damaged UTF-8 and other alphabets first.
        foreign = re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", data)
        if encoding or foreign or not data.decode("utf-8", "ignore").isascii():
            line = data[: error.start].decode(encoding or "utf-8", "ignore").count("\n") + 1
            raise ValueError(
                f"line {line} is not valid {encoding or 'UTF-8 or Windows-1252'} text. "
                "Save the file as UTF-8, or pass encoding=NAME."
            ) from None
        text = data.decode("cp1252")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {twice!r} occurs twice")
    return record


def _json_records(text: str, names: Collection[str]) -> Records:
    """One reader for JSON Lines and for a JSON list, so that both can name a row's line."""
    decoder = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=_unique_keys)

    def skip(position: int) -> int:
        match = _SKIPPED.match(text, position)
        return match.end() if match else position

    position = first = skip(0)
    # A list of messages is one row, and any other list holds the rows.
    is_list = text.startswith("[", position) and not re.compile(
        r'\[\s*\{\s*"(role|from|content)"'
    ).match(text, position)
    position, line, counted = skip(position + is_list), 1, 0
    while position < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if is_list and text[position] == "]":
            position, is_list = skip(position + 1), False
            continue
        try:
            record, end = decoder.raw_decode(text, position)
        except RecursionError:
            raise ValueError(f"line {line} is nested too deeply. Flatten it.") from None
        except ValueError as error:
            raise ValueError(
                f"line {line} is not valid JSON ({error}). Fix or remove it."
            ) from None
        whole_file, position = position == first and skip(end) == len(text), skip(end)
        if whole_file and isinstance(record, dict) and (key := _wrapper_key(record)):
            yield from ((f"{key!r} item {i}", item) for i, item in enumerate(record[key], 1))
        elif whole_file and not is_list and _is_by_column(record, names):
            yield from _transposed(record)
        else:
            yield f"line {line}", record
    if is_list:
        raise ValueError(f"the list stops after line {line} with no ']'. Is the file cut off?")


def _wrapper_key(record: dict[str, Any]) -> str | None:
    """Where the rows are in a file such as ``{"version": 1, "data": [...]}``."""
    usual = ("data", "rows", "examples", "items", "records", "prompts", "questions")
    keys = [key for key in usual if isinstance(record.get(key), list)]
    is_row = {"prompt", "question", "problem", "messages"} & {key.lower() for key in record}
    return keys[0] if len(keys) == 1 and not is_row else None


def _is_by_column(record: Any, names: Collection[str]) -> bool:
    """Whether it is like ``{"prompt": ["Hi"]}``, or pandas' ``{"prompt": {"0": "Hi"}}``."""
    if not isinstance(record, dict) or not all(isinstance(c, dict | list) for c in record.values()):
        return False
    return any(
        all(isinstance(x, str) and (isinstance(column, list) or x.isdigit()) for x in column)
        for name, column in record.items()
        if column and name.strip().casefold() in names
    )


def _transposed(table: dict[str, Any]) -> Records:
    columns = {
        name: column if isinstance(column, dict) else {str(i): v for i, v in enumerate(column)}
        for name, column in table.items()
    }
    first, keys = next(iter(columns.items()))
    for name, column in columns.items():
        if column.keys() != keys.keys():
            raise ValueError(
                f"the columns {first!r} and {name!r} hold different rows. "
                "Give each column a value for every row."
            )
    return ((f"index {key}", {name: columns[name][key] for name in columns}) for key in keys)


def _parquet_records(path: Path) -> Records:
    try:
        from pyarrow import parquet
    except ImportError:
        raise ImportError("Parquet needs pyarrow: pip install 'workbench[data]'.") from None
    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", {key: without_nulls(value) for key, value in row.items()}
    except (ValueError, OSError) as error:
        raise ValueError(f"this is not a whole Parquet file ({error}). Export it again.") from None
