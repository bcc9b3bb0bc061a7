"""What the tutorials import: the checks of their exercises, and the style of their plots.

The solutions and hints are in ``notebooks/exercises``. They are installed with the package, so a
notebook works without its folder.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.course.checking import Exercise, Verdict
from workbench.course.plots import style_plots

__all__ = ["Exercise", "check", "exercises", "solution", "style_plots"]

_PACKAGE = Path(__file__).parents[1]


def check(answer: Callable[..., Any]) -> Verdict:
    """Try the reader's function on a few cases, and show whether it is right or what is off."""
    verdict = _exercise_of(answer).judge(answer)
    verdict.display()
    return verdict


def solution(answer: Callable[..., Any]) -> None:
    """Print one right way to write the function."""
    print(inspect.getsource(_exercise_of(answer).solution))


def exercises() -> dict[str, Exercise]:
    """Every exercise, under the name of the function that it asks for."""
    # A wheel has the notebooks inside the package, and a clone has them beside it.
    folder = _PACKAGE / "notebooks" / "exercises"
    if not folder.exists() and (_PACKAGE.parent / "pyproject.toml").exists():
        folder = _PACKAGE.parent / "notebooks" / "exercises"
    if not folder.exists():
        raise FileNotFoundError(f"{folder} is missing. Install the package again.")
    found: list[Exercise] = []
    for path in sorted(folder.glob("*.py")):
        scope: dict[str, Any] = {}
        exec(compile(path.read_bytes(), path, "exec"), scope)
        found += [value for value in scope.values() if isinstance(value, Exercise)]
    return {exercise.solution.__name__: exercise for exercise in found}


def _exercise_of(answer: Callable[..., Any]) -> Exercise:
    if exercise := exercises().get(getattr(answer, "__name__", "")):
        return exercise
    raise ValueError(
        f"No exercise asks for {answer!r:.60}. Pass the function itself, without calling it, and "
        "keep the name that the notebook gave it."
    )
