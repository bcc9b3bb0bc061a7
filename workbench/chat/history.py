"""Conversations as messages: ``History``, and the ``ChatHistory`` that holds a batch of them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, overload

from tensordict import NonTensorStack, TensorClass

from workbench.chat.ragged import column


@dataclass(frozen=True)
class ToolCall:
    """A request to run a tool. ``error`` says why, if the model's text could not be read as one."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    id: str | None = None
    error: str | None = None

    @classmethod
    def from_dict(cls, call: Mapping[str, Any]) -> "ToolCall":
        """Read an OpenAI-style call, whose arguments are a mapping or a JSON string."""
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError(f"A tool call needs a 'name' and 'arguments', but got {call!r:.200}.")
        arguments = function.get("arguments") or {}
        try:
            arguments = dict(**json.loads(arguments) if isinstance(arguments, str) else arguments)
        except (ValueError, TypeError):
            raise ValueError(
                f"The arguments of a call to {function['name']!r} must be a JSON object, "
                f"but are {arguments!r:.200}."
            ) from None
        return cls(function["name"], arguments, call.get("id"), call.get("error"))

    def to_dict(self, json_arguments: bool = False) -> dict[str, Any]:
        """The call in OpenAI's layout."""
        arguments: Any = dict(self.arguments)
        if json_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        call = {"type": "function", "function": {"name": self.name, "arguments": arguments}}
        return call | {key: value for key in ("id", "error") if (value := getattr(self, key))}


@dataclass(frozen=True)
class Message:
    """One turn of a conversation.

    Attributes:
        role: "system", "user", "assistant" or "tool".
        content: What was said, without reasoning and tool calls.
        reasoning: What the model thought first.
        tool_calls: The tools that it asked for.
        name: The tool that a "tool" message comes from.
        tool_call_id: The call that a "tool" message answers.
        written: For a sampled turn, the whole reply as the model wrote it, less the stop token.
    """

    role: str
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    name: str | None = None
    tool_call_id: str | None = None
    written: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.content, str) or not isinstance(self.reasoning, str | None):
            raise ValueError(
                f"The content and reasoning of a {self.role} message must be text, but are "
                f"{self.content!r:.200} and {self.reasoning!r:.80}."
            )
        calls = (c if isinstance(c, ToolCall) else ToolCall.from_dict(c) for c in self.tool_calls)
        object.__setattr__(self, "tool_calls", tuple(calls))

    @classmethod
    def from_dict(cls, message: Mapping[str, Any]) -> "Message":
        """Read an OpenAI-style message. Content may be a string or a list of text parts."""
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(
                f"A message is a dict with 'role' and 'content', but got {message!r:.200}."
            )
        calls = message.get("tool_calls") or ()
        thoughts = (message.get(key) for key in ("reasoning_content", "reasoning", "thinking"))
        reasoning = next((text for text in thoughts if text is not None), None)
        content: Any = message.get("content")
        if content is None and (calls or reasoning):
            content = ""
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        name, call_id = message.get("name"), message.get("tool_call_id")
        return cls(message["role"], content, reasoning, calls, name, call_id)

    def to_dict(self, json_arguments: bool = False) -> dict[str, Any]:
        """The message in OpenAI's layout, without the fields that are unset."""
        optional = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.to_dict(json_arguments) for call in self.tool_calls] or None,
            "name": self.name,
            "tool_call_id": self.tool_call_id,
        }
        present = {key: value for key, value in optional.items() if value is not None}
        return {"role": self.role, "content": self.content, **present}

    @property
    def text(self) -> str:
        """The whole turn as one string: reasoning in ``<think>`` tags, content, then calls."""
        if self.written is not None:
            return self.written
        thought = "" if self.reasoning is None else f"<think>{self.reasoning}</think>"
        calls = ({"name": c.name, "arguments": dict(c.arguments)} for c in self.tool_calls)
        tagged = (f"<tool_call>{json.dumps(c, ensure_ascii=False)}</tool_call>" for c in calls)
        return thought + self.content + "".join(tagged)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


class History:
    """A conversation: an immutable sequence of messages, and the tools on offer in it.

    Index it for a ``Message``, slice it or add to it for a new ``History``.

    Args:
        messages: ``Message`` objects or OpenAI-style dicts. A string is one user message.
        tools: The JSON schemas of the tools that the model may call.

    Example:
        >>> history = History("What is 2 + 2?") + Message("assistant", "4")
        >>> history[-1].content
        '4'
    """

    __slots__ = ("messages", "tools")

    def __init__(
        self,
        messages: "Messages" = (),
        tools: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        if isinstance(messages, str):
            messages = [Message("user", messages)]
        elif isinstance(messages, Message | Mapping):
            messages = [messages]
        elif isinstance(messages, History):
            tools = tools or messages.tools
        elif not isinstance(messages, Iterable):
            raise ValueError(f"Expected a string or a list of messages, but got {messages!r:.200}.")
        self.messages: tuple[Message, ...] = tuple(
            m if isinstance(m, Message) else Message.from_dict(m) for m in messages
        )
        try:  # Data sets often keep them as one JSON string.
            schemas = map(dict, json.loads(tools) if isinstance(tools, str) else tools)
            self.tools: tuple[Mapping[str, Any], ...] = tuple(schemas)
        except (TypeError, ValueError):
            raise ValueError(
                f"'tools' must be a list of JSON schemas, like env.tools.schemas, not {tools!r:.80}"
                ". Give functions to ChatEnv(tools=...), and rename a column that means otherwise."
            ) from None

    def to_messages(self, *, json_arguments: bool = False) -> list[dict[str, Any]]:
        """OpenAI-style messages. Call arguments are dicts, or JSON strings as the API has them."""
        return [message.to_dict(json_arguments) for message in self.messages]

    @staticmethod
    def stack(histories: Iterable[Any]) -> NonTensorStack:
        """Make a batch that a TensorDict can hold, index, stack and concatenate."""
        return column(History(history) for history in histories)

    def __len__(self) -> int:
        return len(self.messages)

    def __iter__(self) -> Iterator[Message]:
        return iter(self.messages)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> "History": ...
    def __getitem__(self, index: int | slice) -> "Message | History":
        if isinstance(index, slice):
            return History(self.messages[index], self.tools)
        return self.messages[index]

    def __add__(self, other: "Messages") -> "History":
        more = History(other)
        return History(self.messages + more.messages, self.tools or more.tools)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, History):
            return NotImplemented
        return self.messages == other.messages and self.tools == other.tools

    def __deepcopy__(self, memo: dict[int, Any]) -> "History":
        return self

    def __repr__(self) -> str:
        lines = "".join(f"\n  {message.role}: {message.text!r}" for message in self.messages)
        return f"History({lines}\n)" if lines else "History()"

    def _repr_html_(self) -> str:
        from workbench.views.history import history_html

        return history_html(self)


Messages = str | Message | Mapping[str, Any] | Iterable[Message | Mapping[str, Any]]


class ChatHistory(TensorClass["nocast"]):  # type: ignore[name-defined]
    """A batch of conversations around one step: ``full`` is ``prompt`` + ``response``.

    The env writes ``prompt``; the policy writes ``response`` and ``full``. Each holds one
    ``History`` a row, or is ``None`` until it is written.

    Example:
        >>> chat = ChatHistory(prompt=History.stack(["Hello", "Hi"]), batch_size=[2])
        >>> td = policy(TensorDict(history=chat, batch_size=[2]))
        >>> td["history"].response[0][-1].content
    """

    prompt: Any = None
    response: Any = None
    full: Any = None
