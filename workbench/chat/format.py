"""``ChatFormat``: how one model's conversations become token ids, and its replies messages."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from workbench.chat import calls, locality
from workbench.chat.codec import Codec, Span, any_of, defuse
from workbench.chat.history import History, Message, ToolCall
from workbench.chat.layout import ASKED, NEXT, PLAIN, SAID, Layout, between, shared_start
from workbench.chat.template import INLINE_FIX, Template, TemplateError, call_id, probe_tool
from workbench.chat.transcript import Transcript

_STOP_FIX = "Add the token that ends the model's turn to eos_token_id in its generation config."


class Ending(NamedTuple):
    """What a template puts after a reply's last word: ``before``, then the token ``stop``."""

    before: str
    stop: str


@dataclass(frozen=True, eq=False, repr=False)
class _Prefilled(Transcript):
    """A prompt whose text and tokens end with the start of the reply, which its history lacks."""

    prefill: Span = field(default_factory=Span)


class ChatFormat:
    """A tokenizer, its chat template, and the ids that end a reply.

    The policy owns one, and a ``ChatEnv`` is bound to it, so that the two cannot disagree. It works
    with the stock template of any model, and raises ``TemplateError`` (a ``ValueError``) for a
    conversation that the template cannot express.

    Args:
        tokenizer: A Hugging Face tokenizer. Without a template it serves text and token prompts.
        stop_ids: The checkpoint's end-of-sequence ids. The tokenizer's own is added, and so is the
            token that the template closes a turn with, if it closes with none of these.
        template_args: Variables for the template, such as ``{"enable_thinking": False}``.
        inline_tools: Write tools, calls and results as ordinary message text, for a model whose
            template has no place for them.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        stop_ids: Iterable[int] = (),
        template_args: Mapping[str, Any] | None = None,
        inline_tools: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.codec = Codec(tokenizer)
        self.given_stop_ids = frozenset({*stop_ids, tokenizer.eos_token_id} - {None})
        self.stop_ids: frozenset[int] = self.given_stop_ids
        self.template = Template(tokenizer, template_args or {}, self._stop_texts())
        self.inline_tools = inline_tools
        with suppress(TemplateError):  # It is raised again if the template is ever used.
            self.stop_ids |= self._missing_stop()
        self.stops = any_of(self._stop_texts())

    @property
    def has_template(self) -> bool:
        """Whether the tokenizer has a chat template."""
        return bool(self.template.source)

    @property
    def inline_tools(self) -> bool:
        """Whether tools, calls and results are written as ordinary message text."""
        return self.template.inline_tools

    @inline_tools.setter
    def inline_tools(self, value: bool) -> None:
        self.template.inline_tools = value

    @cached_property
    def layout(self) -> Layout:
        """What the template writes around a reply."""
        return Layout.learn(self.template)

    def prompt(self, history: History) -> Span:
        """Encode a conversation, up to where the model starts its reply."""
        if not len(history) or history[-1].role == "assistant":
            raise ValueError(
                "A prompt must end with a message for the model to answer, but this one "
                f"{'ends with an assistant message' if len(history) else 'is empty'}."
            )
        self.template.verify(history)
        return self.codec.start(self.template.render(history))

    def follow(self, history: History, messages: History, last_id: int | None) -> Span:
        """Encode what comes between the model's reply and its next one.

        Nothing that is already encoded is encoded again, so a template that rewrites earlier turns
        cannot change what the model saw.

        Args:
            history: The conversation so far, ending with the reply.
            messages: What the user or the tools say next.
            last_id: The reply's last token. If it is no stop token, the turn is closed first.
        """
        called = bool(history[-1].tool_calls) and not self.inline_tools
        ending = self.ending(called)
        if self.template.reach is not None:
            history = locality.abridged(history, messages, self.template.reach)
        # The template sees a stand-in for each reply, whose real text it might choke on.
        earlier = [_stand_in(m, "a") if m.role == "assistant" else m for m in history[:-1]]
        last = _stand_in(history[-1], SAID) if called else Message("assistant", SAID)
        whole = History([*earlier, last, *messages], history.tools)
        self.template.verify(whole)
        tail = between(self.template.render(whole), SAID)
        if not tail.startswith(ending.before + ending.stop):
            raise TemplateError(
                f"Before a {messages[0].role} message the chat template ends a reply with "
                f"{tail[:40]!r}, not {''.join(ending)!r}. Continue with a user message."
            )
        rest = tail[len(ending.before + ending.stop) :]
        if last_id is None or last_id not in self.stop_ids:
            return self.codec.encode(("" if called else ending.before) + ending.stop + rest, "\n")
        # Any stop token can close a turn. But one that opens the next role has to be the right one.
        closes = ending.stop == self.ending().stop and self.stops.search(self.layout.last)
        if closes or self.codec.piece(last_id) == ending.stop:
            return self.codec.encode(rest, after=ending.stop)
        return self.codec.encode(ending.stop + rest, "\n")

    def prefilled(self, prompt: Transcript, text: str) -> Transcript:
        """``prompt``, with its reply started by ``text``. Like the prompt, that is not trained."""
        if prompt.templated and not self.template.special.match(text):
            text = self.layout.opening(text, prompt.text)
        span = self.codec.encode(defuse(text, self.stops), after="\n")
        return _Prefilled(**vars(prompt + Transcript.of(span, None)), prefill=span)

    def read_reply(self, sampled: Span, prompt: Transcript) -> History | None:
        """The whole reply as a message, with any prefill. A prompt with no history gives None."""
        if prompt.history is None:
            return None
        prefill = prompt.prefill if isinstance(prompt, _Prefilled) else Span()
        reply, before = prefill + sampled, prompt.text.removesuffix(prefill.text)
        if prompt.templated:
            return History(self.parse(reply, before, prompt.history))
        thought, content, written = PLAIN.split(self.without_stop(reply), before)
        return History(Message("assistant", content, thought, written=written))

    def parse(self, reply: Span, prompt: str, history: History) -> Message:
        """Read a sampled reply to ``history``, whose text is ``prompt``, as a message."""
        text = self.without_stop(reply)
        with suppress(TemplateError):
            if (trailer := self.ending().before).strip():
                text = text.removesuffix(trailer)
        reasoning, content, written = self.layout.split(text, prompt)
        found: list[ToolCall] = []
        if history.tools:
            prose, found = self._calls(content, reply.text, prompt, history, self.syntax)
            content = self.template.special.sub("", prose).strip() if found else content
        named = (replace(call, id=call_id(len(history), i)) for i, call in enumerate(found))
        return Message("assistant", content, reasoning, tuple(named), written=written)

    def without_stop(self, reply: Span) -> str:
        """A reply's text, less its stop token."""
        if reply.ids and reply.ids[-1] in self.stop_ids:
            return reply.text[: reply.ends[-2]] if len(reply.ids) > 1 else ""
        return reply.text

    def ending(self, called: bool = False) -> Ending:
        """How a reply ends when a user follows it, or with ``called`` when a tool's result does."""
        return self._tool_probe[0] if called and not self.inline_tools else self._plain_ending

    @property
    def syntax(self) -> calls.Syntax | None:
        """How this model writes calls; None if only its tokenizer can read them.

        Raises ``TemplateError`` if the template cannot take a conversation through a tool call.
        """
        return calls.TAGGED if self.inline_tools else self._tool_probe[1]

    @cached_property
    def _plain_ending(self) -> Ending:
        self.template.verify(History(ASKED) + Message("assistant", SAID) + History(NEXT))
        gap, last = self.layout.gap or "", self.layout.last
        # A template may end the last turn with a stop token, and earlier ones with another token.
        stop = self.stops.search(gap) or (
            self.stops.match(last) and self.template.control.match(gap)
        )
        if not stop:
            raise TemplateError(
                f"The chat template puts {gap!r} between a reply and the next message. None of the "
                f"stop tokens {self._stop_texts()} is in it, so a reply has no known end. "
                f"{_STOP_FIX}"
            )
        return Ending(gap[: stop.start()], stop[0])

    @cached_property
    def _tool_probe(self) -> tuple[Ending, calls.Syntax | None]:
        call = ToolCall("probe", {"count": 7, "word": SAID})
        question = History(ASKED, [probe_tool("probe")])
        asked = question + Message("assistant", tool_calls=(call,))
        self.template.verify(answered := asked + Message("tool", NEXT))
        text = self.template.render(answered)
        gap = between(text, SAID, NEXT)
        if not (stop := self.stops.search(gap)):
            raise TemplateError(
                f"The chat template puts {gap!r} between a tool call and its result. None of the "
                f"stop tokens {self._stop_texts()} is in it, so the model would not wait. "
                f"{_STOP_FIX}"
            )
        ending = Ending(gap[: stop.start()], stop[0])
        turn = between(text, ASKED, SAID) + SAID + ending.before
        reply = turn[len(shared_start(turn, self.layout.header)) :]
        for syntax in calls.SYNTAXES:
            if syntax.parse(reply, question.tools)[1] == [call]:
                return ending, syntax
        prompt = self.template.render(question)
        if self._calls(reply, reply + ending.stop, prompt, question, None)[1] == [call]:
            return ending, None
        raise TemplateError(
            f"The chat template writes a tool call as {reply.replace(SAID, '...')!r}, which is no "
            f"known syntax, and the tokenizer has no response_template that reads it. {INLINE_FIX}"
        )

    def _calls(
        self, content: str, reply: str, prompt: str, history: History, syntax: calls.Syntax | None
    ) -> tuple[str, list[ToolCall]]:
        """A reply's prose and calls. The tokenizer's own parser has the first word."""
        prose, found = syntax.parse(content, history.tools) if syntax else (content, [])
        has_parser = getattr(self.tokenizer, "response_template", None) and not self.inline_tools
        # That parser can pass over a broken call, which the model should hear about.
        if not has_parser or any(call.error for call in found):
            return prose, found
        try:
            parsed = self.tokenizer.parse_response(reply, prefix=prompt, tools=list(history.tools))
            functions = [call.get("function", call) for call in parsed.get("tool_calls") or ()]
            read = [calls.checked(f["name"], f["arguments"], history.tools) for f in functions]
        except Exception as error:  # It raises whatever its field parsers raise.
            return prose, found if syntax else [calls.unreadable(str(error))]
        return (parsed.get("content") or "", read) if read else (prose, found)

    def _stop_texts(self) -> list[str]:
        return [text for token in sorted(self.stop_ids) if (text := self.codec.piece(token))]

    def _missing_stop(self) -> set[int]:
        """The token that closes a turn, if the checkpoint forgot to list it."""
        layout, stops = self.layout, any_of(self._stop_texts())
        if stops.search(layout.gap or "") or stops.match(layout.last.lstrip()):
            return set()
        closers = [
            t for t in self.template.control.findall(layout.last) if t not in layout.think[1]
        ]
        return {self.tokenizer.convert_tokens_to_ids(token) for token in closers[:1]}


def _stand_in(reply: Message, word: str) -> Message:
    """A reply of the same shape that says only ``word``, as its last argument if it calls tools."""
    if not reply.tool_calls:
        return Message("assistant", word)
    blank = tuple(replace(call, arguments={"word": word}) for call in reply.tool_calls)
    return Message("assistant", tool_calls=blank)
