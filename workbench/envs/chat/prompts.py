"""A ChatEnv's data rows, and the first prompt that each becomes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from workbench.chat.format import ChatFormat
from workbench.chat.history import History, Message
from workbench.chat.sources import Row
from workbench.chat.transcript import Transcript

# More tokens than any template spends on wrapping one message.
_WRAPPING = 128


def as_rows(prompts: Iterable[Any]) -> list[Row]:
    """Rows that each have a valid ``messages``, ``text`` or ``tokens``."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"prompts must be a list of rows, not {prompts!r:.80}. Read a file with "
            "wb.load_prompts(path), and put a single prompt in a list."
        )
    rows = []
    for index, prompt in enumerate(prompts):
        try:
            rows.append(_as_row(prompt))
        except ValueError as error:
            raise ValueError(f"prompts[{index}]: {error}") from None
    if not rows:
        raise ValueError("prompts is empty. Give at least one, as in ChatEnv(['What is 2 + 2?']).")
    return rows


def _as_row(prompt: Any) -> Row:
    row = prompt if isinstance(prompt, Mapping) else {"messages": prompt, "answer": None}
    keys = ("messages", "prompt", "tokens", "text")
    key = next((key for key in keys if row.get(key) is not None), None)
    if key is None:
        raise ValueError(
            f"the row has no prompt, only {list(row)}. It needs one of {keys}; "
            "wb.load_prompts(rows, prompt_column=...) reads other names."
        )
    value: Any = row[key]
    if key == "text":
        if not isinstance(value, str) or not value:
            raise ValueError(f"'text' must be a string that is not empty, not {value!r:.80}.")
        return row
    if key == "tokens":
        ids = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(ids, list | tuple) or not ids or any(type(i) is not int for i in ids):
            raise ValueError(f"'tokens' must be a list of token ids, not {value!r:.80}.")
        return {**row, "tokens": list(ids)}
    history = History(value, row.get("tools") or ())
    if not len(history) or history[-1].role == "assistant":
        raise ValueError(
            "a prompt must end with a message for the model to answer, but this one "
            f"{'ends with an assistant message' if len(history) else 'is empty'}."
        )
    plain = key == "messages" and isinstance(value, list) and all(type(m) is dict for m in value)
    tools = {"tools": list(history.tools)} if history.tools else {}
    return row if plain else {**row, "messages": history.to_messages(), **tools}


def _name(row: Row, rows: Sequence[Row]) -> str:
    return next((f"prompts[{i}]" for i, each in enumerate(rows) if each is row), "A prompt")


class Opener:
    """Turns rows into first prompts, for one model.

    Args:
        format: The model's format.
        system: The system message for rows that have none.
        tools: The schemas of the tools on offer. With none, a row may offer its own.
        limit: The most tokens in an episode, and the words for where that limit comes from.
        as_text: Read a lone user message as plain text.
    """

    def __init__(
        self,
        format: ChatFormat,
        system: str | None,
        tools: Sequence[Mapping[str, Any]],
        limit: tuple[int, str] | None,
        as_text: bool,
    ) -> None:
        self.format, self.system, self.tools = format, system, tools
        self.limit, self.as_text = limit, as_text

    def open(self, row: Row, rows: Sequence[Row]) -> Transcript:
        """The prompt for ``row``. Errors name the row by its place among ``rows``."""
        try:
            prompt = self._open(row)
        except ValueError as error:
            raise type(error)(f"{_name(row, rows)}: {error}") from error.__cause__
        if self.limit and len(prompt) >= self.limit[0]:
            assert prompt.history is not None
            raise ValueError(
                f"{_name(row, rows)} ({prompt.history[-1].content[:40]!r}...) has {len(prompt)} "
                f"tokens, which leaves no room for a reply: {self.limit[1]} is {self.limit[0]}. "
                "Shorten or remove that row."
            )
        return prompt

    def check(self, rows: Sequence[Row]) -> list[History]:
        """Refuse any row that the model cannot take. Returns one history of each shape.

        A token is at least a byte, so only the first of a shape and the long rows are encoded.
        """
        overheads: dict[Any, int] = {}
        shapes = []
        for row in rows:
            messages = row.get("messages")
            if messages is None and row.get("tokens") is not None:
                self.open(row, rows)
                continue
            shape = messages and (
                str(row.get("tools")),
                *((m["role"], len(m.get("tool_calls") or ())) for m in messages),
            )
            size = len(str(messages or row["text"]).encode(errors="replace"))
            if shape not in overheads:
                prompt = self.open(row, rows)
                overheads[shape] = len(prompt.text.encode()) + _WRAPPING
                shapes += [prompt.history] if prompt.templated and prompt.history else []
            elif self.limit and size + overheads[shape] >= self.limit[0]:
                self.open(row, rows)
        return shapes

    def _open(self, row: Row) -> Transcript:
        codec, text = self.format.codec, row.get("text")
        if row.get("messages") is not None:
            history = History(row["messages"], self.tools or row.get("tools") or ())
            if not (self.as_text and len(history) == 1):
                if self.system is not None and history[0].role != "system":
                    history = History(Message("system", self.system)) + history
                return Transcript.of(self.format.prompt(history), history, templated=True)
            text = history[0].content
        if self.system is not None or self.tools:
            raise ValueError(
                "`system` and `tools` need message prompts and a chat template, but this prompt "
                "is plain text or tokens. Write them into the prompt itself."
            )
        if row.get("messages") is None and (ids := row.get("tokens")) is not None:
            if not 0 <= min(ids) <= max(ids) < len(self.format.tokenizer):
                raise ValueError(
                    f"token ids run from 0 to {len(self.format.tokenizer) - 1}, but these run from "
                    f"{min(ids)} to {max(ids)}. Encode them with this model's tokenizer."
                )
            span = codec.decode(ids)
            return Transcript.of(span, History(span.text))
        return Transcript.of(codec.start(str(text)), History(str(text)))
