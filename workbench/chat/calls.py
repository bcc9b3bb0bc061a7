"""Reading tool calls out of a reply, in the syntaxes that models write them in.

No syntax is tied to a model. ``ChatFormat`` renders a call with the model's own template, and
picks the syntax that reads it back.
"""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from workbench.chat.history import ToolCall

_Calls = list[tuple[Any, Any]]


class _Bare(str):
    """An argument written without quotes: only the tool's schema can tell 7 from "7"."""


def _json_object(call: Any) -> tuple[Any, Any]:
    if not isinstance(call, dict):
        raise ValueError('expected an object with "name" and "arguments"')
    key = next((key for key in ("arguments", "parameters", "args") if key in call), None)
    return call.get("name"), call[key] if key else {}


def _json(body: str) -> _Calls:
    return [_json_object(json.loads(body))]


def _named(pattern: str, body: str) -> _Calls:
    """Read a name followed by its arguments in JSON."""
    match = _whole(pattern, body)
    return [(match["name"], json.loads(match["arguments"]))]


def _whole(pattern: str, body: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, body, re.DOTALL):
        return match
    raise ValueError("expected a tool's name and its arguments")


def _pairs(pattern: str, body: str) -> dict[str, _Bare]:
    pairs, position, compiled = {}, 0, re.compile(rf"\s*{pattern}", re.DOTALL)
    while match := compiled.match(body, position):
        pairs[match[1]], position = _Bare(match[2]), match.end()
    if body[position:].strip():
        raise ValueError("an argument is not closed")
    return pairs


def _tagged(body: str) -> _Calls:
    if body.startswith("<function="):
        match = _whole(r"<function=([^>]+)>(.*)</function>", body)
        return [(match[1], _pairs(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", match[2]))]
    if match_ := re.fullmatch(r"([\w.-]+)\s*(<arg_key>.*)?", body, re.DOTALL):
        pair = r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>"
        return [(match_[1], _pairs(pair, match_[2] or ""))]
    return _json(body)


def _invoke(body: str) -> _Calls:
    call = r'<[^<>]*invoke name="([^"]+)">(.*?)</[^<>]*invoke>'
    pair = r'<[^<>]*parameter name="([^"]+)"[^<>]*>(.*?)</[^<>]*parameter>'
    if re.sub(call, "", body, flags=re.DOTALL).strip():
        raise ValueError("a call is not closed")
    return [(name, _pairs(pair, inner)) for name, inner in re.findall(call, body, re.DOTALL)]


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        constants = {"true": True, "false": False, "null": None}
        return ast.Constant(constants[node.id]) if node.id in constants else node


def _python(body: str) -> _Calls:
    try:
        statements = ast.parse(body).body
    except SyntaxError:  # Some templates write a string's line breaks as they are.
        statements = ast.parse(body.replace("\n", r"\n")).body
    nodes = [getattr(statement, "value", None) for statement in statements]
    if len(nodes) == 1 and isinstance(nodes[0], ast.List):
        nodes = list(nodes[0].elts)
    calls: _Calls = []
    for node in nodes:
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("expected name(argument=value, ...)")
        arguments = {k.arg: ast.literal_eval(_JsonNames().visit(k.value)) for k in node.keywords}
        calls.append((ast.unparse(node.func), arguments))
    return calls


def _listed_or_named(body: str) -> _Calls:
    if body.startswith("["):
        return [_json_object(call) for call in json.loads(body)]
    return _named(r"(?P<name>[^\[]+)(\[CALL_ID\]\w+)?\[ARGS\](?P<arguments>.*)", body)


def _unquoted_keys(body: str) -> _Calls:
    match = _whole(r"call:([^{]+)(\{.*\})", body)
    parts = match[2].split('<|"|>')
    parts[::2] = [re.sub(r"([{,])\s*([^{}\[\],:]+):", r'\1"\2":', part) for part in parts[::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return [(match[1], json.loads("".join(parts)))]


@dataclass(frozen=True)
class Syntax:
    """One way to write calls: patterns for what opens and closes one, and a reader for the rest."""

    name: str
    opener: str
    closer: str
    reader: Callable[[str], _Calls]

    def parse(self, text: str, tools: Iterable[Mapping[str, Any]]) -> tuple[str, list[ToolCall]]:
        """Split a reply into its prose and its calls. A call that cannot be read has an error."""
        prose: list[str] = []
        calls: list[ToolCall] = []
        while opened := re.search(self.opener, text):
            prose.append(text[: opened.start()])
            text = text[opened.end() :]
            if not (closed := re.search(self.closer, text)):
                return "".join(prose), [*calls, unreadable("it is cut off")]
            body, text = text[: closed.start()].strip(), text[closed.end() :]
            try:
                read = [checked(name, arguments, tools) for name, arguments in self.reader(body)]
                calls += read or [unreadable("it is empty")]
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
                calls.append(unreadable(str(error)))
        return "".join([*prose, text]), calls


def unreadable(why: str) -> ToolCall:
    """Stands for text that was meant as a call but is not one."""
    return ToolCall("unknown", error=f"could not read the tool call: {why}")


def checked(name: Any, arguments: Any, tools: Iterable[Mapping[str, Any]]) -> ToolCall:
    """A call from parsed parts, with bare values typed by the tool's schema."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise ValueError("it has no name that a tool could have")
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError(f"its arguments must be an object, not {json.dumps(arguments):.40}")
    functions = (tool.get("function", tool) for tool in tools)
    function: Mapping[str, Any] = next((f for f in functions if f.get("name") == name), {})
    schemas = function.get("parameters", {}).get("properties", {})
    typed = {key: _typed(value, schemas.get(key, {})) for key, value in arguments.items()}
    # The round trip refuses what JSON cannot hold, such as a Python set.
    return ToolCall(name, json.loads(json.dumps(typed)))


def _typed(value: Any, schema: Mapping[str, Any]) -> Any:
    if isinstance(value, _Bare) and "string" not in schema.get("type", "string"):
        for read in (json.loads, ast.literal_eval):
            try:
                return read(value.strip())
            except (ValueError, SyntaxError):
                continue
    return value


TAGGED = Syntax("<tool_call> tags", "<tool_call>", "</tool_call>", _tagged)
SYNTAXES = (
    TAGGED,
    Syntax(
        "invoke tags",
        r"((<\|eom\|><\|start\|>assistant)? to=[\w.-]+<\|message\|>)?<[^<>/]*calls>",
        "</[^<>]*calls>",
        _invoke,
    ),
    Syntax("Python calls", "<function_calls>", "</function_calls>", _python),
    Syntax("Python calls", r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _python),
    Syntax("[TOOL_CALLS]", r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])|\Z", _listed_or_named),
    Syntax("call:name{...}", r"<\|tool_call>", r"<tool_call\|>", _unquoted_keys),
    Syntax(
        "to=functions.name",
        r"(<\|channel\|>\w+)? ?to=functions\.",
        r"\Z",
        partial(_named, r"(?P<name>[\w.-]+).*?<\|message\|>(?P<arguments>.*)"),
    ),
    Syntax(
        "name, then JSON",
        "(<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(function<｜tool▁sep｜>)?",
        "<｜tool▁call▁end｜>(<｜tool▁calls▁end｜>)?",
        partial(_named, r"(?P<name>[\w.-]+)(<｜tool▁sep｜>|\s*```json)(?P<arguments>.*?)(```)?"),
    ),
    Syntax(
        "JSON message",
        r"(?<![\w.-])[\w.-]*<\|content_invoke_tool_json\|>",
        r"<\|end_message\|>|\Z",
        _json,
    ),
    Syntax("bare JSON", r'<\|python_tag\|>|\A\s*(?=\{\s*"(name|type)")', r"\Z", _json),
)
