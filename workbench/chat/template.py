"""Rendering a history with a stock chat template, and refusing what the template would lose."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

from workbench.chat import locality
from workbench.chat.codec import any_of, defuse
from workbench.chat.history import History, Message, ToolCall

_NONCE = secrets.token_hex(6)
INLINE_FIX = (
    "Load the policy with inline_tools=True (or set policy.format.inline_tools = True) to write "
    "tools, calls and results as ordinary message text, or use a model made for tools."
)
# Takes the place of the function that templates read the clock with. Only plain data can be passed
# to a template, so it has to be a macro.
_HELD_CLOCK = (
    "{% macro strftime_now(format) %}{% set s = namespace(text=format) %}"
    "{% for code, value in held_clock %}{% set s.text = s.text.replace(code, value) %}{% endfor %}"
    "{{ s.text }}{% endmacro %}\n"
)
_HOW_TO_CALL = 'To use one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


class TemplateError(ValueError):
    """A chat template is missing, or cannot express a conversation."""


def sentinel(label: object) -> str:
    """A word that stands in for a field, to find where a template puts it."""
    return f"s{_NONCE}{label}z"


def probe_tool(name: str) -> dict[str, Any]:
    """The schema of a made-up tool with a string and an integer argument."""
    kinds = {"count": "integer", "word": "string"}
    properties = {key: {"type": kind, "description": key} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": list(kinds)}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


class Template:
    """A tokenizer's chat template, with its arguments and its clock held still.

    Templates differ in how they want a message laid out, so the layout is found by trial.
    """

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any], stops: list[str]) -> None:
        self.tokenizer = tokenizer
        self.arguments = dict(arguments)
        self.now = datetime.now()
        self.inline_tools = False
        self._original = tokenizer.chat_template
        source = self.arguments.get("chat_template") or tokenizer.chat_template or ""
        self.source: str = "".join(source.values()) if isinstance(source, dict) else source
        self.reads_clock = "strftime_now" in self.source
        added = tokenizer.added_tokens_decoder.values()
        special = {t.content for t in added if t.special} | {*tokenizer.all_special_tokens, *stops}
        # Tags such as <tool_response> are often tokens of their own without being "special".
        markup = {t.content for t in added if t.content in self.source and t.content[0] in "<["}
        self.special = any_of(token for token in special if len(token.strip()) > 1)
        self.control = any_of(token for token in special | markup if len(token.strip()) > 1)
        self._verified: set[Any] = set()

    def render(self, history: History, reply: bool = True) -> str:
        """The text of ``history``, followed by the opening of a reply if ``reply``.

        Control tokens inside messages come out defused, so that ``Codec.encode`` keeps them text.
        """
        if self.tokenizer.chat_template != self._original:
            raise TemplateError(
                "The tokenizer's chat template was changed after the policy was made. Follow that "
                "with policy.format = wb.ChatFormat(policy.tokenizer, stop_ids=...)."
            )
        content_lists = self._content_lists
        if history.tools and not self.inline_tools and not self.lists_tools:
            history = _with_offer(history)
        calls = not self.inline_tools and any(message.tool_calls for message in history)
        return self._render(history, reply, content_lists, calls and self._json_arguments)

    def verify(self, history: History) -> None:
        """Raise unless the template shows every message, call and tool of such a history."""
        shape = (
            self.inline_tools,
            len(history.tools),
            *((m.role, len(m.tool_calls)) for m in history),
        )
        if shape in self._verified:
            return
        fields: dict[str, str] = {}

        def mark(what: str) -> str:
            fields[word := sentinel(len(fields))] = what
            return word

        tools = [probe_tool(mark("the list of tools")) for _ in history.tools]
        messages = []
        for message in history:
            calls = tuple(
                replace(call, arguments={"word": mark("tool calls")}) for call in message.tool_calls
            )
            what = "tool results" if message.role == "tool" else f"{message.role} messages"
            content = "" if calls else mark(what)
            messages.append(replace(message, content=content, reasoning=None, tool_calls=calls))
        text = self.render(History(messages, tools), reply=history[-1].role != "assistant")
        lost = list(dict.fromkeys(what for word, what in fields.items() if word not in text))
        if lost:
            raise TemplateError(
                f"The chat template drops {' and '.join(lost)}. {self._fix(history)}"
            )
        self._verified.add(shape)

    @cached_property
    def reach(self) -> int | None:
        """As ``locality.reach``. A tokenizer that renders in a way of its own is not local."""
        renderer = getattr(self.tokenizer.apply_chat_template, "__module__", None)
        is_stock = renderer == "transformers.tokenization_utils_base"
        return locality.reach(self.source) if is_stock else None

    @cached_property
    def lists_tools(self) -> bool:
        """Whether the template shows the tools on offer. If not, the first message has to."""
        history = History("a", [probe_tool(word := sentinel(""))])
        return word in self._render(history, True, self._content_lists, False)

    @cached_property
    def _content_lists(self) -> bool:
        """Whether content has to be a list of parts."""
        if not self.source:
            raise TemplateError(
                f"{self.tokenizer.name_or_path or 'This tokenizer'} has no chat template, so it "
                "cannot take messages. Use an instruct model, or give this one plain text: load "
                "the policy with input_mode='text', or pass --input-mode text to `workbench "
                "train`. Each prompt must then be one message, or a row like {'text': ...}."
            )
        word = sentinel("")
        try:
            return word not in self._render(History(word), True, False, False)
        except TemplateError:
            return True

    @cached_property
    def _json_arguments(self) -> bool:
        """Whether a call's arguments have to be a JSON string."""
        call = Message("assistant", tool_calls=(ToolCall("f", {"word": sentinel("")}),))
        history = History([Message("user", "a"), call, Message("tool", "b")], [probe_tool("f")])
        try:
            text = self._render(history, True, self._content_lists, False)
        except TemplateError:
            return True
        return str(call.tool_calls[0].arguments) in text

    def _render(self, history: History, reply: bool, lists: bool, json_arguments: bool) -> str:
        plain = _inlined(history) if self.inline_tools else history
        messages = []
        for message in _with_call_ids(plain):
            # The author of a system prompt or a worked example means a tag like <think> as a tag.
            tokens = self.special if message.role in ("system", "assistant") else self.control
            fields = defuse(message.to_dict(json_arguments), tokens)
            if message.reasoning is not None:
                fields["thinking"] = fields["reasoning_content"]
            if lists:
                fields["content"] = [{"type": "text", "text": fields["content"]}]
            messages.append(fields)
        tools, arguments = defuse(plain.tools, self.control) or None, self.arguments
        try:
            if self.reads_clock:
                source = self.tokenizer.get_chat_template(arguments.get("chat_template"), tools)
                codes = set(re.findall("(?<!{)%-?[aAbBdeFHIjmMpSTyYzZ]", source))
                clock = [(code, self.now.strftime(code)) for code in codes]
                arguments = arguments | {"chat_template": _HELD_CLOCK + source, "held_clock": clock}
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=reply, tokenize=False, **arguments
            )
        except Exception as error:  # A template is a program, and can raise anything.
            roles = ", ".join(message.role for message in history)
            raise TemplateError(
                f"The chat template rejects a conversation of [{roles:.200}]: "
                f"{str(error).rstrip('.')}. {self._fix(history)}"
            ) from error

    def _fix(self, history: History) -> str:
        has_tools = history.tools or any(m.tool_calls or m.role == "tool" for m in history)
        if has_tools and not self.inline_tools:
            return INLINE_FIX
        if any(message.role == "system" for message in history):
            return "If it takes no system message, put that text in the first user message."
        return "Give it user and assistant messages in turn, starting with the user's."


def _with_call_ids(history: History) -> Iterator[Message]:
    """The messages, with each result tied to its call by name and id, as some templates need."""
    waiting: list[ToolCall] = []
    for turn, message in enumerate(history):
        if message.tool_calls:
            waiting = [
                replace(call, id=call.id or call_id(turn, index), error=None)
                for index, call in enumerate(message.tool_calls)
            ]
            message = replace(message, tool_calls=tuple(waiting))
        elif message.role == "tool" and waiting:
            call = next((c for c in waiting if c.id == message.tool_call_id), waiting[0])
            waiting.remove(call)
            message = replace(message, name=message.name or call.name, tool_call_id=call.id)
        yield message


def call_id(turn: int, index: int) -> str:
    """An id for a call: nine letters and digits, which is the strictest that templates ask."""
    return f"c{turn:05}{index:03}"


def _inlined(history: History) -> History:
    """The history with its tools, calls and results written into user and assistant messages."""
    messages: list[Message] = []
    for role, run in groupby(history, key=lambda message: message.role):
        if role == "tool":
            results = (f"<tool_response>{message.content}</tool_response>" for message in run)
            messages.append(Message("user", "\n".join(results)))
            continue
        for message in run:
            content = replace(message, reasoning=None, written=None).text
            messages.append(Message(role, content, message.reasoning))
    inlined = History(messages, history.tools)
    return History(_with_offer(inlined, _HOW_TO_CALL).messages) if history.tools else inlined


def _with_offer(history: History, *advice: str) -> History:
    """The history with its tools' schemas written into its first message."""
    schemas = (json.dumps(t.get("function", t), ensure_ascii=False) for t in history.tools)
    offer, first = "\n".join(["Tools:", *schemas, *advice]), history[0]
    parts = (first.content, offer) if first.role == "system" else (offer, first.content)
    return History(replace(first, content="\n\n".join(parts))) + history[1:]
