"""What holds, and what does not, for a model's tokenizer and chat template."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from workbench.chat.format import ChatFormat
from workbench.chat.history import History, Message, ToolCall
from workbench.chat.template import TemplateError, probe_tool

Status = Literal["ok", "note", "fail"]
_Result = tuple[Status, str]
_QUESTION = History("What is 2 + 2?")


@dataclass(frozen=True)
class Finding:
    """The outcome of one check.

    Attributes:
        name: What was checked.
        status: "ok"; "note" for a limit that is refused or worked around; "fail" if training
            would be wrong.
        detail: What was found, and what to do about it.
    """

    name: str
    status: Status
    detail: str


def check_format(format: ChatFormat) -> list[Finding]:
    """Check a format's template, stop ids, pad, BOS, system messages, turns, tools and escaping."""
    findings = []
    for name, check in _CHECKS.items():
        try:
            findings.append(Finding(name, *check(format)))
        except TemplateError as error:
            if name == "template":
                findings.append(
                    Finding(name, "fail" if format.has_template else "note", str(error))
                )
            elif findings[0].status == "ok":
                findings.append(Finding(name, "note", f"Refused at set-up. {error}"))
    return findings


def _template(format: ChatFormat) -> _Result:
    format.prompt(_QUESTION)
    detail = f"A prompt ends with {format.layout.header!r}."
    if format.template.reads_clock:
        detail += f" The template's clock is held at {format.template.now:%Y-%m-%d}."
    return "ok", detail


def _stop_ids(format: ChatFormat) -> _Result:
    def named(ids: frozenset[int]) -> str:
        return ", ".join(f"{format.codec.piece(i)!r} ({i})" for i in sorted(ids))

    fix = "Set eos_token_id in the generation config to the token that ends a reply."
    if not format.stop_ids:
        return "fail", f"There is no stop token, so every reply runs to its limit. {fix}"
    if added := format.stop_ids - format.given_stop_ids:
        return "note", (
            f"The template ends a turn with {named(added)}, which the checkpoint does not list. "
            f"It stops replies here too. For other tools: {fix}"
        )
    if format.has_template and not format.stops.search(
        format.layout.last + (format.layout.gap or "")
    ):
        return "fail", f"The template ends a reply with none of {named(format.stop_ids)}. {fix}"
    return "ok", f"Replies stop at {named(format.stop_ids)}."


def _pad(format: ChatFormat) -> _Result:
    pad = format.tokenizer.pad_token_id
    what = "There is no pad token" if pad is None else f"The pad id is {pad}"
    what += ", which is also a stop id" if pad in format.stop_ids else ""
    return "ok", f"{what}. Masks are recorded while sampling, so nothing depends on it."


def _bos(format: ChatFormat) -> _Result:
    bos = format.tokenizer.bos_token_id
    chat = format.prompt(_QUESTION) if format.has_template else format.codec.start("Hello")
    if bos is not None and chat.ids[:2] == [bos, bos]:
        return "fail", "The template writes BOS twice. Remove one from the tokenizer's template."
    if format.codec.bos_id is None:
        return (
            "ok",
            "The tokenizer adds no BOS, so a prompt has one only if the template writes it.",
        )
    return "ok", f"Every prompt starts with one {format.tokenizer.bos_token!r}."


def _system(format: ChatFormat) -> _Result:
    format.prompt(History(Message("system", "Be brief.")) + _QUESTION)
    return "ok", "A system message reaches the model."


def _turns(format: ChatFormat) -> _Result:
    answered = _QUESTION + Message("assistant", "4")
    format.follow(answered, History("Sure?"), None)
    if format.template.render(answered + History("Sure?")).startswith(
        format.template.render(_QUESTION)
    ):
        return "ok", "A conversation can go on after a reply."
    return "ok", "The template rewrites earlier turns; rollouts keep the tokens that the model saw."


def _tools(format: ChatFormat) -> _Result:
    call = Message("assistant", tool_calls=(ToolCall("probe"),))
    asked = History(_QUESTION, [probe_tool("probe")]) + call
    format.follow(asked, History(Message("tool", "4")), None)
    how = f"as {format.syntax.name}" if format.syntax else "by the tokenizer's response template"
    detail = f"Calls are read {how}, and results reach the model."
    if not (format.inline_tools or format.template.lists_tools):
        detail += " The template does not list the tools, so the first message does."
    return "ok", detail


def _control_text(format: ChatFormat) -> _Result:
    added = format.tokenizer.added_tokens_decoder
    tokens = {
        i: t.content for i, t in added.items() if format.template.control.fullmatch(t.content)
    }

    def controls(content: str) -> list[int]:
        return [token for token in format.prompt(History(content)).ids if token in tokens]

    plain, seen = controls("a"), controls(" ".join(["a", *tokens.values()]))
    unknown = format.tokenizer.unk_token_id
    if extra := {tokens[t] for t in {*seen} - {unknown} if seen.count(t) > plain.count(t)}:
        return "fail", (
            f"Text in a message can become the control token {min(extra)!r}. Remove such text from "
            "prompts and tool results, or use another tokenizer."
        )
    return "ok", "Text that spells a control token stays text inside a message."


_CHECKS: dict[str, Callable[[ChatFormat], _Result]] = {
    "template": _template,
    "stop ids": _stop_ids,
    "pad": _pad,
    "BOS": _bos,
    "system messages": _system,
    "many turns": _turns,
    "tools": _tools,
    "control-token text": _control_text,
}
