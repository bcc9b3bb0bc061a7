"""Read the raw records of a file or a data set, each with the place that an error should name."""

import gzip
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import chardet

from workbench._base.progress import bars_as_text
from workbench.data.tables import Reading, delimited_records, workbook_records

Records = Iterator[tuple[str, Any]]
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".txt", ".parquet", ".xlsx")
# Guesses between one-byte encodings are often wrong on short text, so only one is a candidate.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/[\w.-]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")
_SKIPPED = re.compile(r"(?:[\s,\ufeff\x1a]++|(?://|#)[^\n]*+)*+")


class TypedFloat(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 stays 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_records(
    source: Any, reading: Reading, split: str | None = None, config: str | None = None
) -> Records:
    """Yield ``(place, record)`` for a file, a data set, a DataFrame or a list."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.exists() and not path.is_dir():
            if split or config:
                raise ValueError("a file has no splits or configurations. Leave those options out.")
            return _file_records(path, reading)
        source = _hub_dataset(source, split, config)
    if isinstance(source, Mapping):
        if (split or "train") not in source:
            raise ValueError(f"it is a dict of {list(source)}. Pass split=NAME, or a list of rows.")
        source = source[split or "train"]
    if hasattr(source, "features"):  # A Hugging Face data set, which is Arrow inside.
        source = map(_from_arrow, source.with_format(None))
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    return ((f"row {number}", record) for number, record in enumerate(source, 1))


@bars_as_text()
def _hub_dataset(source: str | os.PathLike[str], split: str | None, config: str | None) -> Any:
    path = Path(source).expanduser()
    hub = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if not path.is_dir() and (not hub or path.suffix.lower() in (*_SUFFIXES, ".gz")):
        raise FileNotFoundError(
            f"There is no file {path} (looked in {path.absolute().parent}). Check the path."
        )
    try:
        import datasets
    except ImportError:
        raise ImportError(
            f"{source} is not a file. If it is a data set: pip install datasets"
        ) from None
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(str(path))
        if hub and not path.is_dir():
            return datasets.load_dataset(
                hub["id"], config or hub["config"], split=split or hub["split"] or "train"
            )
    except (OSError, ValueError, RuntimeError) as error:
        raise FileNotFoundError(
            f"{source} is not a file, and did not load as a data set: {error}\nCheck the path, or "
            "name a hub data set as owner/name:config@split."
        ) from None
    raise ValueError("this is a folder. Name a file in it.")


def _file_records(path: Path, reading: Reading) -> Records:
    with path.open("rb") as file:
        magic = file.read(4)
        if magic == b"PAR1" or path.suffix.lower() == ".parquet":
            return _parquet_records(path)
        if magic == b"PK\x03\x04" or path.suffix.lower() == ".xlsx":
            return workbook_records(path, reading)
        if magic == b"\xd0\xcf\x11\xe0":
            raise ValueError("this is an old or encrypted Excel file. Save it as .xlsx or .csv.")
        data = magic + file.read()
    try:
        text = _decode(gzip.decompress(data) if magic[:2] == b"\x1f\x8b" else data, reading)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"this file is damaged ({error}). Copy or export it again.") from None
    if fence := re.match(r"\s*```\w*(?=\n)", text):  # Pasted from a chat.
        text = text[fence.end() :].rstrip().removesuffix("```")
    if "json" in "".join(path.suffixes[-2:]).lower() or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json_records(text, reading.names)
    return delimited_records(text, reading)


def _from_arrow(value: Any, is_row: bool = True) -> Any:
    """Undo Arrow's merging of nested keys, which gives each row the others' keys as None."""
    if isinstance(value, dict):
        return {k: _from_arrow(v, False) for k, v in value.items() if is_row or v is not None}
    return [_from_arrow(item, False) for item in value] if isinstance(value, list) else value


def _decode(data: bytes, reading: Reading) -> str:
    plain = data.replace(b"\x1a", b" ")  # DOS's end mark would make a short file look binary.
    detect = partial(chardet.detect, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    encoding = reading.encoding or detect(plain)["encoding"]
    try:
        text = data.decode(encoding or "utf-8")
    except LookupError:
        raise LookupError(f"There is no encoding {encoding!r}. Give one like cp1250.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} is not valid {encoding or 'UTF-8'} text. Save the file as UTF-8, or pass "
            "encoding=NAME."
        ) from None
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if encoding == "Windows-1252" != reading.encoding and (odd := re.search(r"[^\0-\x7f]", text)):
        *above, before = text[: odd.start()].split("\n")
        sample = before[-40:] + text[odd.start() : odd.start() + 40].partition("\n")[0]
        reading.doubts["encoding"] = (
            f"this is not Unicode, and was read as Windows-1252 (cp1252). Check line "
            f"{len(above) + 1}: {sample!r}. If it is garbled, pass encoding=NAME, such as cp1250."
        )
    return text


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
    is_list = bool(re.compile(r'\[(?!\s*\{\s*"(role|from|content)")').match(text, position))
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
            raise ValueError(f"line {line} is not valid JSON ({error}). Fix it.") from None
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
    keys = [key for key in record if key.lower() in usual and isinstance(record[key], list)]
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
        raise ImportError("Parquet needs pyarrow: pip install pyarrow") from None
    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", _from_arrow(row)
    except (ValueError, OSError) as error:
        raise ValueError(f"this is not a whole Parquet file ({error}). Export it again.") from None
