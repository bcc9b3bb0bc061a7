"""Load prompts from files, lists and Hugging Face data sets into one kind of row."""

import gzip
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from workbench.data.conversations import to_messages
from workbench.data.files import SUFFIXES, Records, TypedFloat, file_records, without_nulls

MAX_ROW_SIZE = 1_000_000
MAX_ROW_DEPTH = 32

# The first tier that a row has is used. Two columns of one tier must agree.
_Tiers = tuple[tuple[str, ...], ...]
_PROMPTS = (("messages", "conversations", "conversation"), ("prompt", "question", "problem"))
_ANSWERS = (("answer",), ("target",), ("solution",))
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/[\w.-]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")


def load_prompts(
    source: str | os.PathLike[str] | Iterable[Any],
    *,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    split: str | None = None,
    config: str | None = None,
    encoding: str | None = None,
) -> list[dict[str, Any]]:
    """Load prompts as rows with ``messages``, ``answer`` and the data's other columns.

    A prompt is a string, or an OpenAI or ShareGPT conversation. An assistant message that ends a
    conversation is taken out of the prompt, and is the answer if the row has no other. An answer
    is a string as it was typed, or None. Every row has every column, None where it had no value.

    Args:
        source: A JSON Lines, JSON, CSV, TSV, Parquet or xlsx file; a hub data set, as
            ``"owner/name"`` or ``"owner/name:config@split"``; a ``datasets.Dataset``; a pandas
            DataFrame; or a list of dicts, strings or conversations.
        prompt_column: By default ``messages``, ``conversations``, ``prompt``, ``question`` or
            ``problem``, in any letter case.
        answer_column: By default ``answer``, ``target`` or ``solution``, in any letter case.
        split: The split of a Hugging Face data set; ``"train"`` by default.
        config: The configuration of a hub data set.
        encoding: Of a text file that is none of UTF-8, UTF-16 and Windows-1252.

    Raises:
        FileNotFoundError: There is no such file or data set.
        ValueError: The data is empty, broken or ambiguous. The message names the line.
    """
    prompts: _Tiers = ((prompt_column.strip().casefold(),),) if prompt_column else _PROMPTS
    answers: _Tiers = ((answer_column.strip().casefold(),),) if answer_column else _ANSWERS
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"
    rows = []
    columns: dict[str, None] = {}
    try:
        for place, record in _records(source, sum(prompts, ()), split, config, encoding):
            try:
                row = _row(record, prompts, answers)
            except ValueError as error:
                raise ValueError(f"{place} {error}") from None
            if row is not None:
                rows.append(row)
                columns.update(dict.fromkeys(row))
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{label} is damaged ({error}). Copy or export it again.") from None
    if not rows:
        raise ValueError(
            f'{label} is empty. Add rows such as {{"prompt": "2 + 3?", "answer": "5"}}.'
        )
    if answer_column and all(row["answer"] is None for row in rows):
        raise ValueError(
            f"{label} has no answers in a column {answer_column!r}. Set answer_column to one of "
            f"its other columns: {list(columns)[2:]}."
        )
    blank = dict.fromkeys(["messages", "answer", *sorted(columns)])
    for index, row in enumerate(rows):
        rows[index] = blank | row
    return rows


def _records(
    source: Any, names: tuple[str, ...], split: str | None, config: str | None, encoding: str | None
) -> Records:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.exists() and not path.is_dir():
            if split or config:
                raise ValueError("a file has no splits or configurations. Leave those options out.")
            return file_records(path, names, encoding)
        source = _hub_dataset(source, split, config)
    if isinstance(source, Mapping):
        if (split or "train") not in source:
            raise ValueError(f"it is a dict of {list(source)}. Pass split=NAME, or a list of rows.")
        source = source[split or "train"]
    if hasattr(source, "features"):  # A Hugging Face data set, which is Arrow inside.
        source = ({k: without_nulls(v) for k, v in row.items()} for row in source.with_format(None))
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    return ((f"row {number}", record) for number, record in enumerate(source, 1))


def _hub_dataset(source: str | os.PathLike[str], split: str | None, config: str | None) -> Any:
    path = Path(source).expanduser()
    hub = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if not path.is_dir() and (not hub or path.suffix.lower() in (*SUFFIXES, ".gz")):
        raise FileNotFoundError(
            f"There is no file {path} (looked in {path.absolute().parent}). Check the path."
        )
    try:
        import datasets
    except ImportError:
        raise ImportError(
            f"{source} is not a file. If it is a data set: pip install 'workbench[data]'."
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


def _row(record: Any, prompts: _Tiers, answers: _Tiers) -> dict[str, Any] | None:
    """The row for a record, or None for an empty one."""
    if not isinstance(record, dict | Mapping):
        record = {prompts[-1][0]: record}
    budget = [MAX_ROW_SIZE]
    typed = {str(key).strip(): value for key, value in record.items()}
    row = {key: _checked(value, budget, 1) for key, value in typed.items()}
    if all(map(_blank, row.values())):
        return None
    keys = tuple(row)
    prompt_key, answer_key = (
        _column(row, keys, prompts, "prompt"),
        _column(row, keys, answers, "answer"),
    )
    if prompt_key is None:
        raise ValueError(
            f"has no prompt: its filled columns are {[k for k in row if not _blank(row[k])]}. Fill "
            f"in one of {', '.join(sum(prompts, ()))}, or pass prompt_column=NAME."
        )
    messages = to_messages(row[prompt_key])
    answer = None if answer_key is None else row[answer_key]
    if answer_key and isinstance(typed[answer_key], TypedFloat):
        answer = typed[answer_key].text
    while messages and messages[-1]["role"] == "assistant":
        reply = messages.pop()["content"]
        answer = reply if _blank(answer) else answer
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise ValueError("has no prompt: its conversation has no user message. Add one.")
    if (
        isinstance(row.get("system"), str)
        and row["system"].strip()
        and messages[0]["role"] != "system"
    ):
        messages.insert(0, {"role": "system", "content": row["system"].strip()})
    result = {"messages": messages, "answer": _answer_text(answer)}
    for key, value in row.items():
        if key in (prompt_key, answer_key) or (
            _blank(value) and key.casefold() in sum(prompts + answers, ())
        ):
            continue
        # A column that was passed over keeps its data, under a name that is free.
        result[f"original_{key}" if key in result else key] = value
    return result


@lru_cache(maxsize=64)
def _present(keys: tuple[str, ...], tiers: _Tiers) -> list[list[str]]:
    return [found for tier in tiers if (found := [key for key in keys if key.casefold() in tier])]


def _column(row: dict[str, Any], keys: tuple[str, ...], tiers: _Tiers, kind: str) -> str | None:
    for tier in _present(keys, tiers):
        filled = [key for key in tier if not _blank(row[key])]
        if any(row[key] != row[filled[0]] for key in filled[1:]):
            raise ValueError(
                f"has the columns {filled}, and either could be the {kind}. Rename one, or pass "
                f"{kind}_column=NAME."
            )
        if filled:
            return filled[0]
    return None


def _blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _checked(value: Any, budget: list[int], depth: int) -> Any:
    """A copy of the value in plain lists and dicts, counted against the row's limits."""
    budget[0] -= len(value) if isinstance(value, str | bytes) else 1
    if budget[0] < 0:
        raise ValueError(f"holds more than {MAX_ROW_SIZE:,} characters. Shorten or remove it.")
    if isinstance(value, str):
        return value
    if depth > MAX_ROW_DEPTH:
        raise ValueError(f"is nested more than {MAX_ROW_DEPTH} deep. Flatten it.")
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {
            _checked(k, budget, depth): _checked(v, budget, depth + 1) for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [_checked(item, budget, depth + 1) for item in value]
    return float(value) if isinstance(value, TypedFloat) else value


def _answer_text(answer: Any) -> str | None:
    if _blank(answer):
        return None
    if isinstance(answer, float):  # A typed column holds 18 as 18.0.
        return format(Decimal(repr(answer)), "f").removesuffix(".0")
    if isinstance(answer, bool | list | dict):
        return json.dumps(answer, ensure_ascii=False, default=str)
    return str(answer).strip()
