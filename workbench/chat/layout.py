"""What a template writes around a reply, learned by rendering sentinels."""

import re
from dataclasses import dataclass
from os.path import commonprefix

from workbench.chat.history import History, Message
from workbench.chat.template import Template, TemplateError, sentinel

THINK = ("<think>", "</think>")
ASKED, THOUGHT, SAID, NEXT = map(sentinel, ("asked", "thought", "said", "next"))


@dataclass(frozen=True)
class Layout:
    """The fixed text around a reply.

    Attributes:
        header: From the end of a user's content to the end of the generation prompt.
        lead: What the model itself writes before its content, such as a channel's name.
        think: What opens and what closes reasoning.
        last: What follows the content when the reply ends the conversation.
        gap: What lies between the content and the next user's content, if there can be one.
    """

    header: str
    lead: str
    think: tuple[str, str]
    last: str
    gap: str | None

    @classmethod
    def learn(cls, template: Template) -> "Layout":
        question = History(ASKED)
        template.verify(answered := question + Message("assistant", SAID))
        header = between(template.render(question), ASKED)
        plain = template.render(answered, reply=False)
        before = between(plain, ASKED, SAID)
        think, gap = THINK, None
        try:
            gap = between(template.render(answered + History(NEXT)), SAID, NEXT)
            text = template.render(question + Message("assistant", SAID, THOUGHT), reply=False)
            opening = between(text, ASKED, THOUGHT)
            opener = opening[len(shared_start(header, before, opening)) :]
            closer = between(text, THOUGHT, SAID)
            think = (THINK[0] if THINK[1] in closer else opener, closer)
        except TemplateError:
            pass  # It has no second turn, or no place for reasoning.
        lead = before[len(header) :] if before.startswith(header) else ""
        return cls(header, lead, think, between(plain, SAID), gap)

    def opens_thought(self, prompt: str) -> bool:
        """Whether a prompt leaves the model inside its reasoning."""
        opener = self.think[0].strip()
        return bool(opener) and prompt.rstrip().endswith(opener)

    def opening(self, prefill: str, prompt: str) -> str:
        """What a model would write after ``prompt`` to start its reply with ``prefill``."""
        if prefill.startswith(THINK[0]):
            opener, closer = THINK if THINK[1] in self.think[1] or not self.think[0] else self.think
            thought = prefill.removeprefix(THINK[0]).replace(THINK[1], closer, 1)
            return thought.lstrip() if self.opens_thought(prompt) else opener + thought
        if self.opens_thought(prompt) or THINK[1] in self.lead:
            return prefill
        return self.lead + prefill.removeprefix(self.lead)

    def split(self, reply: str, prompt: str) -> tuple[str | None, str, str]:
        """A reply's reasoning, the rest of it, and the whole with ``<think>`` tags for markup."""
        opened = self.opens_thought(prompt)
        if not prompt.endswith(self.header):  # After a tool's result, the model may write it.
            reply = reply.removeprefix(self.header[len(shared_start(self.header, self.last)) :])
        for opener, closer in (THINK,) if THINK[1] in self.think[1] else (self.think, THINK):
            opener, closer = opener.strip(), closer.strip()
            whole = opener + reply if opened else reply
            if not (opener and closer and whole.lstrip().startswith(opener)):
                continue
            inside = whole.lstrip().removeprefix(opener)
            if closer not in inside and self.lead.strip():
                # Reasoning may also give way to a tool call, under another heading than content's.
                closer = closer.removesuffix(self.lead.strip()) or closer
            thought, closed, rest = inside.partition(closer)
            if opener != THINK[0]:
                whole = THINK[0] + thought + (THINK[1] if closed else "") + rest
            return thought.strip(), rest.lstrip(), whole
        if self.lead.strip():
            reply = reply.removeprefix(self.lead)
        return None, reply, reply


PLAIN = Layout("", "", THINK, "", None)
"""The layout of text that no template made."""


def between(text: str, start: str, end: str | None = None) -> str:
    """The text after the sentinel ``start``, up to the sentinel ``end``."""
    _, found, rest = text.rpartition(start)
    if not found or (end is not None and end not in rest):
        raise TemplateError(
            "The chat template drops or reorders messages, so a reply has no place in it. Use "
            "another model, or give this one plain text, in rows like {'text': ...}."
        )
    return rest if end is None else rest.partition(end)[0]


def shared_start(*texts: str) -> str:
    """The longest start that the texts share, not ending inside a ``<tag>``."""
    return re.sub(r"<[^<>\s]*\Z", "", commonprefix(texts))  # noqa: RUF071
