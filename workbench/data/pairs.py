"""Load data that comes with its replies: preference pairs, and conversations to imitate."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from workbench.chat.history import History, Message
from workbench.chat.layout import shared_start
from workbench.chat.supervised import whole_reply
from workbench.data.columns import Cells, as_text, blank, find, parsed, with_dotted_names
from workbench.data.conversations import is_opening, to_messages
from workbench.data.files import TypedFloat, read_records
from workbench.data.prompts import _CHATS, Row, _Reader
from workbench.data.tables import Reading

Source = str | os.PathLike[str] | Iterable[Any]

_SIDES = ("chosen", "rejected")
_REPLIES = (("completion", "response", "output"),)
_ANSWERS = ("solution", "generated_solution", "answer", "original_answer", "target")
_WORKINGS = ("reasoning", "rationale", "explanation", "thinking", "cot", "complex_cot")
_SPEAKER = re.compile(r"(?:\A\s*|\n+)(System|Human|User|Assistant): ?")


def load_pairs(source: Source, **options: Any) -> list[dict[str, Any]]:
    """Load preferences as pairs with a ``prompt`` (messages), ``chosen`` and ``rejected``.

    A row has a prompt and two replies, as strings or as OpenAI or ShareGPT messages; or two whole
    conversations; or two transcripts with a common beginning. A reply is a string, or a message
    if it has reasoning or tool calls. Pairs that are equal, or that part before their last turn,
    are left out with a warning.

    Args:
        source: A file, a data set or a list, as for ``load_prompts``.
        **options: Those of ``load_prompts``, but for ``answer_column``.

    Example:
        >>> wb.load_pairs([{"question": "2 + 2?", "chosen": "4", "rejected": "5"}])
        [{'prompt': [{'role': 'user', 'content': '2 + 2?'}], 'chosen': '4', 'rejected': '5'}]
    """
    if options.get("answer_column"):
        raise ValueError("A pair has no answer column. Name its replies chosen and rejected.")
    return _load(source, _pair, **options)


def load_conversations(source: Source, **options: Any) -> list[dict[str, Any]]:
    """Load examples for SFT, as rows whose ``messages`` include what the assistant says.

    A row is a whole conversation, or a prompt with a ``completion``, ``response`` or ``output``.
    Failing those, the reply is the longer of ``solution`` and ``answer``, and is kept whole.

    Args:
        source: A file, a data set or a list, as for ``load_prompts``.
        **options: Those of ``load_prompts``. ``answer_column`` names the reply.
    """
    rows = _load(source, _conversation, **options)
    for row in rows:
        if read := row.pop("answered", None):  # Only now is it known which letter a choice has.
            row["messages"] += _continuing(read, [{"role": "assistant", "content": read["answer"]}])
    return rows


def _load(
    source: Source,
    read: Callable[[Cells, _Reader, str], Cells | str],
    *,
    prompt_column: str | None = None,
    prompt_template: str | None = None,
    answer_column: str | None = None,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    config: str | None = None,
    encoding: str | None = None,
) -> list[Cells]:
    """``read`` gives a record's row, or the reason for leaving it out."""
    reader = _Reader(prompt_column, prompt_template, answer_column)
    reading = Reading((*reader.names, "chosen", "text"), columns, encoding, reader.doubts)
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"
    rows, left_out = [], dict[str, list[str]]()
    try:
        for place, given in read_records(source, reading, split, config):
            try:
                if all(map(blank, (record := _as_record(given)).values())):
                    continue
                if isinstance(row := read(record, reader, place), str):
                    left_out.setdefault(row, []).append(place)
                else:
                    rows.append(row | ({"tools": record["tools"]} if record.get("tools") else {}))
            except ValueError as error:
                raise ValueError(f"{place} {error}") from None
        reader.finish()
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None
    doubts = [
        f"rows where {why} are left out: {len(at)}, from {at[0]}." for why, at in left_out.items()
    ]
    if not rows:
        raise ValueError(f"{label} has nothing to train on: {' '.join(doubts) or 'it is empty.'}")
    for doubt in (*reader.doubts.values(), *doubts):
        warnings.warn(f"{label}: {doubt}", stacklevel=3)
    return rows


def _as_record(given: Any) -> Cells:
    """A dict of plain values, with any last message that ``load_prompts`` took out put back."""

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, History | list | tuple):
            return [item.to_dict() if isinstance(item, Message) else item for item in value]
        return value.to_dict() if isinstance(value, Message) else value

    if isinstance(given, Row) and (key := find(dict(given.as_given()), (_CHATS,))):
        last = [m for m in to_messages(given.originals[key])[-1:] if m["role"] == "assistant"]
        given = given | {"messages": given["messages"] + last}
    if not isinstance(given, Mapping):
        given = {"messages": given, "tools": getattr(given, "tools", None) or None}
    return {str(key).strip(): plain(value) for key, value in given.items()}


def _turns(value: Any, may_be_transcript: bool) -> list[Cells]:
    """A cell as messages. Plain text is what the assistant says, as it was written."""
    parts = _SPEAKER.split(value) if may_be_transcript and isinstance(value, str) else []
    if len(parts) > 3 and not parts[0]:
        turns = zip(parts[1::2], parts[2::2], strict=True)
        return to_messages([{"role": role, "content": text.strip()} for role, text in turns])
    items = found if isinstance(found := parsed(value), list) else [found]
    keys = {*items[0]} if items and isinstance(items[0], dict) else set()
    if keys & {"role", "from"} and keys & {"content", "value", "tool_calls"}:
        return to_messages(items)
    if isinstance(value, list):
        raise ValueError(f"has the list {value!r:.80}. Give one text, or messages with roles.")
    text = value.text if isinstance(value, TypedFloat) else value
    return [{"role": "assistant", "content": text if isinstance(text, str) else as_text(text)}]


def _with_prompt(record: Cells, turns: list[Cells], reader: _Reader, place: str) -> list[Cells]:
    """The turns after the record's prompt, unless they are a whole conversation already."""
    key = None if reader.template else find(record, reader.prompt or ("prompt",))
    is_whole = bool(turns) and turns[0]["role"] in ("system", "user")
    if is_whole and (reader.prompt or reader.template):
        raise ValueError("has whole conversations, so leave out the prompt column or template.")
    if is_whole:
        others = {k: v for k, v in record.items() if k.casefold() not in (*_CHATS, "text")}
        record = others | {"messages": turns[:-1] or turns}
    elif key and _SPEAKER.match(str(record[key])) and len(asked := _turns(record[key], True)) > 1:
        record = record | {key: asked}
    if all(map(blank, record.values())):  # The reader would skip it, as an empty line.
        raise ValueError("has no prompt. Fill it in, or remove the row.")
    reader.add(record, place)
    row = reader.rows[-1]
    if is_whole:
        return row["messages"][: "system" in row.used] + turns
    return row["messages"] + _continuing(row, turns)


def _continuing(row: Cells, turns: list[Cells]) -> list[Cells]:
    first = [
        one | {"content": whole_reply(row.get("prefill"), one["content"])} for one in turns[:1]
    ]
    return first + turns[1:]


def _pair(record: Cells, reader: _Reader, place: str) -> Cells | str:
    names = {
        re.sub(r"_?response_?", "", key.casefold()): key
        for key, value in record.items()
        if isinstance(value, str) or not blank(value)
    }
    if not all(side in names for side in _SIDES):
        raise ValueError(f"has {[*names.values()]}, but a pair needs both 'chosen' and 'rejected'.")
    rest = dict(record)
    cells = [rest.pop(names[side]) for side in _SIDES]
    key = find(with_dotted_names(rest), tuple(reader.names))
    asked = as_text(rest.get(key or "", ""))
    chosen, rejected = (_turns(cell, asked in str(cell)) for cell in cells)
    better, worse = ([*map(Message.from_dict, turns)] for turns in (chosen, rejected))
    if better == worse:
        return "the two replies are the same"
    if better[:-1] != worse[:-1] or {better[-1].role, worse[-1].role} != {"assistant"}:
        return "the two sides differ in more than the assistant's last message"
    has_column = key or any(name.casefold() in reader.names for name in rest)  # Even a blank one.
    if len(chosen) == 1 and not (has_column or reader.prompt or reader.template):
        common = shared_start(chosen[0]["content"], rejected[0]["content"])
        if (end := common.rfind("\n" if "\n" in common.lstrip() else " ")) < 1:
            raise ValueError(
                f"has no prompt: its two texts have no common beginning, and its other columns "
                f"are {list(rest)}. Add a column named prompt, or pass prompt_column=NAME."
            )
        reader.doubts["beginning"] = (
            "there is no prompt column, so the common beginning of the two texts is the user's "
            f"message, as in {place}: {common[:end][-40:]!r}. If that is wrong, add a prompt."
        )
        chosen, rejected = (
            [*to_messages(common[:end]), reply | {"content": reply["content"][end + 1 :]}]
            for [reply] in (chosen, rejected)
        )
    both = [_with_prompt(rest, turns, reader, place) for turns in (chosen, rejected)]
    lasts = (turns[-1] for turns in both)
    replies = [m["content"] if Message.from_dict(m).text == m["content"] else m for m in lasts]
    return {"prompt": both[0][:-1], **dict(zip(_SIDES, replies, strict=True))}


def _conversation(record: Cells, reader: _Reader, place: str) -> Cells | str:
    cells = with_dotted_names(record)
    answers = [key for name in _ANSWERS if (key := find(cells, (name,), "answer"))]
    key = find(cells, reader.answer or _REPLIES, "answer")
    if not key and not reader.answer:
        key = max(answers, key=lambda name: len(as_text(cells[name])), default=None)
    if key == "completion" and record.get("label") is False:
        return "the completion has the label false"
    chat = None if reader.names[0] != "messages" else find(cells, (_CHATS, "text"))
    turns = _turns(cells[chat], True) if chat else []
    last = turns[-1] if len(turns) > 1 and turns[-1]["role"] == "assistant" else None
    if last and key and (reader.answer or is_opening(last) or not Message.from_dict(last).text):
        last = None  # The reply is in its own column.
    if last is None:
        is_accepted_list = key in answers and isinstance(cells[key], list)
        turns = _turns(cells[key], False) if key and not is_accepted_list else []
    messages, row = _with_prompt(record, turns, reader, place), reader.rows[-1]
    if any(message.get("weight") == 0 for message in messages):
        reader.doubts["weight"] = (
            f"messages with weight 0, as in {place}, are trained like the others. If only each "
            "last message should be, use turns='last'."
        )
    if not last and (workings := find(record, _WORKINGS)):
        reader.doubts["workings"] = (
            f"the column {workings!r} is not trained. If it should be, join it to the reply."
        )
    is_choice = row["messages"][-1]["content"].endswith("the letter of the best choice.")
    if not last and row["answer"] and (not turns or (is_choice and key in row.used)):
        whole_reply(row.get("prefill"), row["answer"])  # Any refusal is raised here, with its line.
        return {"messages": row["messages"], "answered": row}
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError(
            f"has no reply among its columns {list(record)}. End its conversation with the "
            "assistant's message, add a completion, or pass answer_column=NAME."
        )
    return {"messages": messages}
