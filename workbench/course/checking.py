"""Compare a reader's function with a solution, and with the likely mistakes."""

import copy
import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

from workbench.views.page import View, escape

Function = Callable[..., Any]
Status = Literal["blank", "wrong", "right"]

_LOOKS = {
    "blank": ("Not answered yet.", "#888888"),
    "wrong": ("Not yet.", "#f58220"),
    "right": ("Right.", "#10b981"),
}


class Verdict(View):
    """What a check found. It is shown and never raised, so that Run All goes on past it."""

    def __init__(self, status: Status, message: str, *details: str) -> None:
        title, colour = _LOOKS[status]
        evidence = "\n".join(details)
        # Inline styles outlive the style sheet, which an untrusted notebook loses.
        box = f"padding:6px 12px;border-left:3px solid {colour};background-color:{colour}1c"
        plain = "margin:6px 0 0;white-space:pre-wrap;font-family:monospace"
        shown = evidence and f'<div style="{plain}">{escape(evidence)}</div>'
        body = f'<div style="{box}"><b>{title}</b> {escape(message)}{shown}</div>'
        super().__init__(body, f"{title} {message}\n{evidence}".strip())
        self.status, self.message = status, message


@dataclass(frozen=True)
class Exercise:
    """A function for the reader to write.

    Args:
        solution: A right answer, with the name that the notebook asks for.
        lesson: What to tell a reader who got it right.
        cases: Arguments to try, in order, each under the hint for an answer that first fails there.
        mistakes: Wrong answers, each under the hint for an answer that always agrees with it.
        observe: Takes an answer and a case, and returns what to compare. Without it, that is the
            answer's result.
        observed: What to call that.
    """

    solution: Function
    lesson: str
    cases: Mapping[str, tuple[Any, ...]]
    mistakes: Mapping[str, Function] = field(default_factory=dict)
    observe: Function | None = None
    observed: str = "result"

    def judge(self, answer: Function) -> Verdict:
        """The verdict on an answer, which describes the first case that it gets wrong."""
        results, expected = self._results(answer), self._results(self.solution)
        if all(isinstance(result, _NoResult) for result in results):
            return Verdict("blank", "Make the function return your answer, and run the cell again.")
        for (hint, case), result, right in zip(self.cases.items(), results, expected, strict=True):
            if _same(result, right):
                continue
            given = "given: " + ", ".join(map(_written, case))
            if isinstance(result, _NoResult):
                return Verdict("wrong", f"Your function returned nothing here. {hint}", given)
            if isinstance(result, Exception):
                error = _described(result, answer)
                return Verdict("wrong", f"That raised an error. {hint}", given, *error)
            yours = f"your {self.observed}: {_written(result)}"
            why = self._known_mistake(results) or hint
            return Verdict("wrong", why, given, yours, f"expected: {_written(right)}")
        return Verdict("right", self.lesson)

    def _known_mistake(self, results: list[Any]) -> str | None:
        for hint, mistake in self.mistakes.items():
            if _same(results, self._results(mistake)):
                return hint
        return None

    def _results(self, function: Function) -> list[Any]:
        """For each case, plain lists and numbers, or the error that was raised."""

        def call(*arguments: Any) -> Any:
            if (result := function(*arguments)) is None or result is ...:
                raise _NoResult
            return result

        results = []
        for case in self.cases.values():
            case = copy.deepcopy(case)  # An answer may change its arguments.
            try:
                results.append(_plain(self.observe(call, *case) if self.observe else call(*case)))
            except Exception as error:
                results.append(error)
        return results


class _NoResult(Exception):
    """The function returned None, or the ``...`` of a blank exercise."""


def _described(error: Exception, answer: Function) -> list[str]:
    """The reader's own line at which an error was raised, if there is one, and then the error."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f"at: {frame.line}" for frame in frames if frame.name == answer.__name__ and frame.line]
    return [*own[-1:], f"{type(error).__name__}: {error}"]


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, Real) and isinstance(b, Real):
        return math.isclose(a, b, abs_tol=1e-4) or (math.isnan(a) and math.isnan(b))
    return type(a) is type(b) and a == b


def _written(value: Any) -> str:
    if isinstance(value := _plain(value), list):
        return f"[{', '.join(map(_written, value))}]"
    return f"{round(value, 4) + 0:g}" if isinstance(value, float) else f"{value!r:.200}"
