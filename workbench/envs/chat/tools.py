"""Python functions as tools: schemas from their signatures, and calls run side by side."""

import asyncio
import inspect
import json
import re
import threading
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal

from workbench.chat.history import Message, ToolCall
from workbench.envs.blocking import all_resolved

_AT_ONCE = 128
_TYPES: dict[Any, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """The JSON schema that a model is shown for a tool.

    Types come from the annotations, the description from the docstring's opening, and the
    arguments' descriptions from its ``Args:`` section, if it has one. A function that has a
    ``tool_schema`` attribute is shown as that, and checks its own arguments.
    """
    if hasattr(function, "tool_schema"):
        return function.tool_schema
    inner = getattr(function, "func", function)  # A functools.partial has no name of its own.
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    if not callable(function) or not re.fullmatch(r"[\w.-]+", name):
        raise TypeError(f"A tool is a function with a name (no lambda), not {function!r:.80}.")
    doc = inspect.getdoc(inner) or ""
    description, *sections = re.split(r"^([A-Z]\w+):\s*$", doc, flags=re.MULTILINE)
    listed = dict(zip(sections[::2], sections[1::2], strict=True)).get("Args", "")
    _, *parts = re.split(r"^(\w+)(?: \(.*?\))?:", inspect.cleandoc(listed), flags=re.MULTILINE)
    notes = dict(zip(parts[::2], parts[1::2], strict=True))
    properties, required = {}, []
    for key, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"The tool {name} must take {key!r} by name. Remove the '/'.")
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        try:
            properties[key] = _schema(parameter.annotation)
        except KeyError:
            raise TypeError(
                f"A model cannot write {key}: {parameter.annotation} for the tool {name}. Use str, "
                "int, float, bool, list, dict, Literal, or a union of those."
            ) from None
        properties[key]["description"] = " ".join(notes.get(key, "").split())
        required += [key] if parameter.default is parameter.empty else []
    parameters = {"type": "object", "properties": properties, "required": required}
    body = {"name": name, "description": description.strip(), "parameters": parameters}
    return {"type": "function", "function": body}


def _schema(hint: Any) -> dict[str, Any]:
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint in (inspect.Parameter.empty, Any):
        return {"type": list(_TYPES.values())}
    if origin is typing.Annotated:
        return _schema(args[0])
    if origin is Literal:
        return _union([{"type": _TYPES[type(arg)]} for arg in args]) | {"enum": list(args)}
    if origin in (typing.Union, types.UnionType):
        nullable = {"nullable": True} if type(None) in args else {}
        return _union([_schema(arg) for arg in args if arg is not type(None)]) | nullable
    if origin in (list, Sequence):
        return {"type": "array"} | ({"items": _schema(args[0])} if args else {})
    return {"type": _TYPES[dict if origin is Mapping else origin]}


def _union(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    kinds = list(dict.fromkeys(kind for schema in schemas for kind in _kinds(schema)))
    return schemas[0] if len(schemas) == 1 else {"type": kinds[0] if len(kinds) == 1 else kinds}


def _kinds(schema: Mapping[str, Any]) -> list[str]:
    return [schema["type"]] if isinstance(schema["type"], str) else schema["type"]


def _fits(value: Any, schema: Mapping[str, Any]) -> bool:
    if value is None and schema.get("nullable"):
        return True
    kind, kinds = _TYPES.get(type(value)), _kinds(schema)
    if kind not in kinds and not (kind == "integer" and "number" in kinds):
        return False
    items = value if kind == "array" and "items" in schema else ()
    return value in schema.get("enum", [value]) and all(_fits(v, schema["items"]) for v in items)


class Toolbox:
    """Runs a model's calls. Whatever goes wrong becomes the text of that call's result.

    Args:
        functions: The tools, sync or async.
        timeout: Seconds to wait for one call.
        max_output: The most characters of a result that the model is shown.
    """

    def __init__(
        self, functions: Iterable[Callable[..., Any]], timeout: float, max_output: int
    ) -> None:
        functions = [functions] if callable(functions) else list(functions)
        if not (timeout > 0 and max_output > 0):
            raise ValueError(
                f"tool_timeout and max_tool_output must be over 0, not {timeout} and {max_output}."
            )
        self.timeout, self.max_output = timeout, max_output
        self.schemas = [tool_schema(function) for function in functions]
        names = [schema["function"]["name"] for schema in self.schemas]
        if len(set(names)) < len(names):
            raise ValueError(f"Each tool needs a name of its own, but they are {names}.")
        self._functions: dict[str, Any] = dict(zip(names, functions, strict=True))

    def run(self, calls: Sequence[ToolCall]) -> list[Message]:
        """The tool message that answers each call."""
        turn = asyncio.Semaphore(_AT_ONCE)
        texts = all_resolved(self._answer(call, turn) for call in calls)
        return [
            Message("tool", self._capped(text), name=call.name, tool_call_id=call.id)
            for call, text in zip(calls, texts, strict=True)
        ]

    async def _answer(self, call: ToolCall, turn: asyncio.Semaphore) -> str:
        if fault := call.error or self._fault(call):
            return f"Error: {fault}"
        try:
            async with turn, asyncio.timeout(self.timeout) as clock:
                arguments = json.loads(json.dumps(call.arguments))  # The history keeps its own.
                result, raised = await _in_thread(self._functions[call.name], arguments)
                if raised is not None:
                    return _describe(raised)
                result = await result if inspect.isawaitable(result) else result
                if isinstance(result, dict | list):
                    return json.dumps(result, ensure_ascii=False, default=str)
                return str(result)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise  # The rollout was interrupted.
            return _describe(error)
        except (Exception, SystemExit) as error:
            if clock.expired():
                return f"Error: {call.name} took longer than {self.timeout:g} seconds"
            return _describe(error)

    def _fault(self, call: ToolCall) -> str | None:
        if call.name not in self._functions:
            return f"there is no tool {call.name!r}; the tools are {', '.join(self._functions)}"
        if hasattr(self._functions[call.name], "tool_schema"):
            return None
        parameters = self.schemas[list(self._functions).index(call.name)]["function"]["parameters"]
        schemas = parameters["properties"]
        for key, value in call.arguments.items():
            if key not in schemas:
                return (
                    f"{call.name} has no argument {key!r}; it takes {', '.join(schemas) or 'none'}"
                )
            if not _fits(value, schemas[key]):
                wanted = {k: v for k, v in schemas[key].items() if k != "description"}
                return f"the argument {key!r} must fit {json.dumps(wanted)}"
        missing = [key for key in parameters["required"] if key not in call.arguments]
        return f"{call.name} needs the argument {missing[0]!r}" if missing else None

    def _capped(self, text: str) -> str:
        extra = len(text) - self.max_output
        return text if extra <= 0 else f"{text[: self.max_output]}\n[{extra} more characters cut]"


def _describe(error: BaseException) -> str:
    return f"Error: {type(error).__name__}: {error}"


async def _in_thread(function: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Any, Any]:
    """What a call returned and what it raised.

    The thread is a daemon, so a call that never returns holds up no other, nor Python's exit.
    """
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result((function(**arguments), None))
        except BaseException as error:
            future.set_result((None, error))

    threading.Thread(target=work, name="workbench-tool", daemon=True).start()
    return await asyncio.wrap_future(future)
