"""A ChatEnv's data rows, and the first prompt that each becomes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

from workbench.chat.format import ChatFormat
from workbench.chat.history import History, Message
from workbench.chat.sources import PromptSource, Row
from workbench.chat.transcript import Transcript

# More tokens than any template spends on wrapping one message.
_WRAPPING = 128


def as_rows(prompts: Iterable[Any]) -> list[Row]:
    """Rows that each have a valid ``messages``, ``text`` or ``tokens``."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"prompts must be a list of rows, not {prompts!r:.80}. Read a file with "
            "wb.load_prompts(path), and put a single prompt in a list. A PromptSource needs the "
            "methods next_prompts, state_dict and load_state_dict."
        )
    rows = []
    for index, prompt in enumerate(prompts):
        try:
            rows.append(_as_row(prompt))
        except ValueError as error:
            raise ValueError(f"prompts[{index}]: {error}") from None
    if not rows:
        raise ValueError(
            "prompts is empty. Give at least one, as in ChatEnv(['What is 2 + 2?']). An env with "
            "a PromptSource has no prompts of its own to be evaluated on."
        )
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
    if not isinstance(row.get("prefill"), str | None):
        raise ValueError(f"'prefill' must be a string, not {row['prefill']!r:.80}.")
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
    if len(history) > 1 and history[-1].role == "assistant" != history[-2].role:
        if row.get("prefill") or history[-1].tool_calls:
            raise ValueError(
                "an assistant message at the end is the start of the reply, so it cannot come with "
                "tool calls or a 'prefill'. Remove it, or write all of it as the row's 'prefill'."
            )
        row, history, value = {**row, "prefill": history[-1].text}, history[:-1], None
    if not len(history) or history[-1].role == "assistant":
        raise ValueError(
            "a prompt must end with a message for the model to answer, but this one "
            f"{'ends with an assistant message' if len(history) else 'is empty'}."
        )
    plain = key == "messages" and isinstance(value, list) and all(type(m) is dict for m in value)
    tools = {"tools": list(history.tools)} if history.tools else {}
    return row if plain else {**row, "messages": history.to_messages(), **tools}


def own_copy(row: Row) -> dict[str, Any]:
    """A deep copy for one episode. A value that cannot be copied, such as a lock, is shared."""
    own = copy(row) if isinstance(row, dict) else dict(row)
    for held in (own, getattr(own, "__dict__", {})):  # A loaded row has attributes too.
        for key, value in list(held.items()):
            with suppress(Exception):  # An object's own way of refusing can raise anything.
                held[key] = deepcopy(value)
    return own


@dataclass
class UserSource:
    """A user's ``PromptSource``, with its prompts checked and its state under one key."""

    source: PromptSource

    @property
    def prompts(self) -> Sequence[Row]:
        """No rows are known in advance."""
        return ()

    def next_prompts(self, count: int) -> Sequence[Row]:
        prompts = self.source.next_prompts(count)
        if not isinstance(prompts, list | tuple) or len(prompts) != count:
            raise ValueError(
                f"{type(self.source).__name__}.next_prompts({count}) must return a list of {count} "
                f"prompts, not {prompts!r:.200}."
            )
        return as_rows(prompts)

    def state_dict(self) -> dict[str, Any]:
        # A state may hold the source's own lists, which would change before a step was undone.
        return {"source": deepcopy(self.source.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.source.load_state_dict(deepcopy(state["source"]))

    def __getattr__(self, name: str) -> Any:
        if name not in ("observe", "set_seed"):  # The methods that a source may have.
            raise AttributeError(name)
        return getattr(self.source, name)


def _name(row: Row, rows: Sequence[Row]) -> str:
    return next((f"prompts[{i}]" for i, each in enumerate(rows) if each is row), "A prompt")


@dataclass(eq=False)
class Opener:
    """Turns rows into first prompts, for one model.

    Args:
        format: The model's format.
        system: The system message for rows that have none.
        tools: The schemas of the tools on offer. With none, a row may offer its own.
        limit: The most tokens in an episode, and the words for where that limit comes from.
        as_text: Read a lone user message as plain text.
        prefill: The start of the reply for rows that have none.
    """

    format: ChatFormat
    system: str | None
    tools: Sequence[Mapping[str, Any]]
    limit: tuple[int, str] | None
    as_text: bool
    prefill: str | None = None

    def open(self, row: Row, rows: Sequence[Row]) -> Transcript:
        """The prompt for ``row``. Errors name the row by its place among ``rows``."""
        try:
            prompt = self._open(row)
            if prefill := self._prefill(row):
                prompt = self.format.prefilled(prompt, prefill)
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
            size = len(f"{messages or row['text']}{self._prefill(row)}".encode(errors="replace"))
            if shape not in overheads:
                prompt = self.open(row, rows)
                overheads[shape] = len(prompt.text.encode()) + _WRAPPING
                shapes += [prompt.history] if prompt.templated and prompt.history else []
            elif self.limit and size + overheads[shape] >= self.limit[0]:
                self.open(row, rows)
        return shapes

    def _prefill(self, row: Row) -> str:
        return (self.prefill if row.get("prefill") is None else row["prefill"]) or ""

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
