"""A conversation as messages, a line for each."""

from workbench.chat.history import History, Message
from workbench.views.page import bar, count, escape, page
from workbench.views.tokens import line


def history_html(history: History) -> str:
    """The view as an HTML fragment."""
    head = [count(len(history), "message")]
    if names := [str(tool.get("function", tool).get("name")) for tool in history.tools]:
        head.append(f'<span class="end dim">tools: {escape(", ".join(names))}</span>')
    lines = (line(f'<span class="dim">{escape(m.role)}</span>', _body(m)) for m in history)
    return page(f'<div class="card">{bar(*head)}{"".join(lines)}</div>')


def _body(message: Message) -> str:
    parts = [f'<em class="dim">{escape(message.reasoning)}</em>'] if message.reasoning else []
    parts += [escape(message.content)] if message.content else []
    for call in message.tool_calls:
        arguments = ", ".join(f"{key}={value!r}" for key, value in call.arguments.items())
        parts.append(f"<b>→ {escape(call.error or f'{call.name}({arguments})')}</b>")
    return "\n".join(parts)
