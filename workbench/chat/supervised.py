"""Written conversations as token ids, with a mask on what the assistant says."""

import re
from dataclasses import replace

from workbench.chat.codec import BREAK, Span
from workbench.chat.format import ChatFormat
from workbench.chat.history import History, Message
from workbench.chat.layout import THINK, THOUGHT, shared_start
from workbench.chat.template import TemplateError


def examples(
    format: ChatFormat, history: History, last_only: bool = False
) -> list[tuple[Span, list[bool]]]:
    """The sequences that teach a conversation's assistant turns, each with its mask.

    Every turn is learned after the very prompt that would be sent to ask for it. Turns share a
    sequence as long as each extends the last; where the template rewrites the past, a new one
    starts.
    """
    turns = [i for i, message in enumerate(history) if message.role == "assistant"]
    if not turns or turns[0] == 0:
        raise ValueError("A conversation needs an assistant message, with a prompt before it.")
    sequences: list[tuple[Span, list[bool]]] = []
    text, stop = "", ""
    for turn in turns[-1:] if last_only else turns:
        format.template.verify(history[: turn + 1])
        context = format.template.render(history[:turn])
        if text and context.startswith(text):
            span, mask = sequences.pop()
            span += format.codec.encode(context[len(text) :], after=stop)
        else:
            span, mask = format.codec.start(context), []
        target, stop = _target(format, history[:turn], history[turn], context)
        mask += [False] * (len(span.ids) - len(mask))
        span += format.codec.encode(target + stop, after=format.codec.piece(span.ids[-1]))
        sequences.append((span, mask + [True] * (len(span.ids) - len(mask))))
        text = context + target + stop
    return sequences


def whole_reply(prefill: str | None, answer: object) -> str:
    """The reply that starts with a row's prefill and gives its answer, or the first of several."""
    text = str(answer[0] if isinstance(answer, list | tuple) else answer)
    if not prefill or text.startswith(prefill):
        return text
    # An answer is stored without the space that it needs after "Answer:" or "The answer is".
    needs_space = re.search(r"([:=]|\bis)\Z", prefill) and not text[:1].isspace()
    whole = prefill + " " * bool(needs_space) + text
    if THINK[0] in prefill and THINK[1] not in whole:
        raise ValueError(
            f"has a prefill that opens {THINK[0]}, and an answer that never closes it. Write the "
            "whole reply, with its reasoning, as the assistant's last message."
        )
    return whole


def _target(format: ChatFormat, before: History, reply: Message, context: str) -> tuple[str, str]:
    """What a model would have to write after ``context`` to give ``reply``, and its stop token."""

    def render(message: Message) -> str:
        return format.template.render(before + message, reply=False)

    opened = format.layout.opens_thought(context)
    if opened and reply.reasoning is None and THINK[1] in reply.content:
        thought, _, content = reply.content.lstrip().removeprefix(THINK[0]).partition(THINK[1])
        reply = replace(reply, reasoning=thought.strip(), content=content.lstrip())
    says_more = reply.tool_calls and reply.content.strip()
    if says_more and THOUGHT not in render(replace(reply, content=THOUGHT)):
        raise TemplateError(
            "The chat template drops what an assistant says beside a tool call "
            f"({reply.content!r:.60}). Leave the content of such messages empty."
        )
    whole = render(reply)
    shows_thought = THOUGHT in render(replace(reply, reasoning=THOUGHT))
    target = whole[len(context) :]
    closes = not opened or format.layout.think[1].strip() in target
    if not (whole.startswith(context) and closes and (shows_thought or not reply.reasoning)):
        target = _after_preamble(format, reply, context, render(replace(reply, reasoning=None)))
    if stop := format.stops.search(target):
        return target[: stop.start()], stop[0]
    # This template has no closing token: the model stops by opening the next role.
    return target, format.ending(bool(reply.tool_calls)).stop


def _after_preamble(format: ChatFormat, reply: Message, context: str, bare: str) -> str:
    """The target where a prompt and a finished turn differ in how they lay out reasoning."""
    shared = shared_start(context, bare)
    preamble = context[len(shared) :].replace(BREAK, "")
    if not format.layout.header.endswith(preamble):
        raise TemplateError(
            "The chat template lays out a prompt differently once it is answered, so the answer "
            "cannot be told from it. If there is a system message, move it into the user's."
        )
    body = re.sub(r"\A\s*(<think>)?\s*</think>\s*", "", bare[len(shared) :])
    opener, closer = format.layout.think
    if format.layout.opens_thought(context):
        return (reply.reasoning or "") + closer + body
    if not reply.reasoning:
        return body
    if closer.strip() in format.layout.header or THINK[1] in format.layout.header:
        raise TemplateError(
            "The chat template's prompt turns reasoning off, but a message has some. Remove it, or "
            "turn it on, usually with template_args={'enable_thinking': True}."
        )
    return opener + reply.reasoning + closer + body
