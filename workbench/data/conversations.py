"""Turn a string, an OpenAI conversation or a ShareGPT conversation into messages."""

import json
import re
from typing import Any

from workbench.data.columns import parsed

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "developer": "system", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']""")
# A reply that stops in an open tag, fence or box, or on words that something has to follow.
_OPENING = re.compile(
    r"<(think|thinking|reasoning|answer)>(?!.*</\1>)|\A[^`]*```\w*\s*\Z|\A\s*\{\s*\Z"
    r"|(\w\W?:\**| =|boxed\{|answer is|\Alet.{,20} step by step\W?)\s*\Z",
    re.DOTALL | re.IGNORECASE,
)


def is_opening(message: dict[str, Any]) -> bool:
    """Whether an assistant's message is the start of a reply, for the model to continue."""
    looks_open = _OPENING.search(message["content"]) and not message.get("tool_calls")
    return bool(message.get("prefix", looks_open))


def to_messages(prompt: Any) -> list[dict[str, Any]]:
    """The prompt as OpenAI-style messages."""
    is_written_out = isinstance(prompt, str) and _WRITTEN_OUT.match(prompt)  # In a table's cell.
    if is_written_out and isinstance(prompt := parsed(prompt.strip()), str):
        raise ValueError("has a conversation that is not valid JSON. Fix it.")
    if isinstance(prompt, str | int | float):
        return [{"role": "user", "content": str(prompt).strip()}]
    if not isinstance(prompt, list):
        raise ValueError(
            f"has the prompt {prompt!r:.80}. Give a string or a list of messages, or pass "
            "prompt_column=NAME with a nested name such as question.text."
        )
    return [_message(item) for item in prompt]


def _message(item: Any) -> dict[str, Any]:
    fields = item if isinstance(item, dict) else {}
    rest = {str(key).strip().lower(): value for key, value in fields.items() if value is not None}
    speaker = str(rest.pop("role", None) or rest.pop("from", None)).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(
            f"has a message with no known role: {item!r:.80}. Give each message a 'content', and "
            "a 'role' of system, user, assistant or tool."
        )
    content = rest.pop("content", rest.pop("value", None))
    if speaker == "function_call":
        try:
            call = json.loads(content)
        except (ValueError, TypeError):
            raise ValueError(f"has a function call that is not JSON: {content!r:.80}.") from None
        content, rest["tool_calls"] = "", [{"type": "function", "function": call}]
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None  # type: ignore[arg-type]
    elif content is None and _ROLES[speaker] == "assistant":
        content = ""
    if not isinstance(content, str | int | float):
        raise ValueError(
            f"has a message whose content is not text: {item!r:.80}. Give it text only."
        )
    return {"role": _ROLES[speaker], "content": str(content), **rest}
