"""Turn a string, an OpenAI conversation or a ShareGPT conversation into messages."""

import ast
import json
import re
from typing import Any

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "developer": "system", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']""")


def to_messages(prompt: Any) -> list[dict[str, Any]]:
    """The prompt as OpenAI-style messages."""
    if isinstance(prompt, str) and _WRITTEN_OUT.match(prompt):  # A conversation in a table's cell.
        try:
            prompt = (
                json.loads(prompt) if prompt.lstrip("[{ \n")[0] == '"' else ast.literal_eval(prompt)
            )
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            raise ValueError(
                f"has a conversation that is not valid JSON ({error}). Fix it."
            ) from None
    if isinstance(prompt, str | int | float):
        return [{"role": "user", "content": str(prompt).strip()}]
    if not isinstance(prompt, list):
        raise ValueError(f"has the prompt {prompt!r:.80}. Give a string or a list of messages.")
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
            content, rest["tool_calls"] = (
                "",
                [{"type": "function", "function": json.loads(content)}],
            )
        except (ValueError, TypeError):
            raise ValueError(
                f"has a function call that is not JSON: {content!r:.80}. Fix it."
            ) from None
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
