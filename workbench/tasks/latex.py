"""Compare LaTeX answers with math-verify, in other processes and with a time limit.

SymPy can spend for ever on a short input, and math-verify's own time limit needs signals and the
main thread. This file is also the script that those processes run.
"""

import atexit
import faulthandler
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_SECONDS = 1.3
# Arithmetic between two plain numbers, and the functions that a question asks to have worked out.
_UNDONE = re.compile(
    r"(?<![\w^.])(?<!sqrt\{)(?<![_^}]\{)[\d.]++[} ]*+(?:[-+*×÷^]|\\div)[({ -]*+[\d.]++"
    r"(?! ?(?:[a-zA-Z(/]|\\(?!div|end|\\)))|[\d)]!(?!=)|\\(?:.?binom|sum|prod|int|lim|log|ln|gcd"
    r"|lfloor|lceil|(?:arc)?(?:sin|cos|tan|sec|csc|cot))(?![a-z])|sqrt\{?\d++[} ×]*+\\sqrt"
)
_idle: deque["_Worker"] = deque()


def latex_equal(answer: str, gold: str) -> bool:
    """Whether two LaTeX expressions are equal. False if that cannot be shown in time.

    An answer that leaves more arithmetic undone than the gold does is not equal to it.
    """
    answer, gold = (
        re.sub(r"\\[][()](?<!\\\\.)|(?<!\\)\$", "", t).strip(" \n.") for t in (answer, gold)
    )
    if len(answer + gold) > 2000:
        return False
    words = re.sub(r"\\(?:text|begin|end)\w* ?\{[^{}]*\}|\\[a-zA-Z]+", "", f"{answer} {gold}")
    # math-verify would read a word as a product of letters, and pick one side of an "or".
    if re.search(r"(?!sqrt)\b[a-zA-Z]{4}", words):
        return False
    if re.search(r"\bor\b", answer) and not re.search(r"\bor\b|,|\\pm", gold):
        return False
    if importlib.util.find_spec("math_verify") is None:
        warnings.warn(
            "LaTeX answers are compared as text only. To compare them by value, install "
            "math-verify: pip install math-verify",
            stacklevel=1,
        )
        return False
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _Worker()
    if worker.process.poll() is not None:
        worker.close()
        worker = _Worker()
    try:
        verdict = worker.ask(answer, gold)
    except BaseException:
        worker.close()
        raise
    if verdict is None:
        warnings.warn("A LaTeX answer took too long to check, and counts as wrong.", stacklevel=1)
    _idle.append(worker)
    return bool(verdict) and _worked_out(_result(answer), _result(gold))


def _worked_out(answer: str, gold: str) -> bool:
    if len(_UNDONE.findall(answer)) > len(_UNDONE.findall(gold)):
        return False
    # A constant may be written in another way, but not with more terms or many more numbers.
    numbers = [len(re.findall(r"[\d.]+", text)) for text in (answer, gold)]
    terms = [len(re.findall(r"[\w})] ?[-+]", text)) for text in (answer, gold)]
    is_longer = numbers[0] > numbers[1] + 1 or (terms[0] > terms[1] and _is_constant(answer))
    return not (is_longer and _is_constant(gold))


def _is_constant(latex: str) -> bool:
    return not re.search(r"[a-df-hj-zA-Z,]|\\pm", re.sub(r"\\(?!pm)[a-z]+", "", latex))


def _result(latex: str) -> str:
    """The last side of each equation, in which a plain fraction reads as a single number."""
    latex = re.sub(r"[^,;=]*+=", "", latex)
    latex = re.sub(r"\\[cdt]?frac ?(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d))", r"{\1\2\3\4}", latex)
    return re.sub(r"\\times|\\cdot", "×", re.sub(r"\\left|\\right", "", latex))


class _Worker:
    def __init__(self) -> None:
        self.ready = False
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )

    def ask(self, answer: str, gold: str) -> bool | None:
        """The verdict, or None if the process ran out of time."""
        assert self.process.stdin and self.process.stdout
        self.ready = self.ready or self.process.stdout.readline() == "ready\n"
        if not self.ready:
            raise RuntimeError(
                "math-verify failed to load. See why: python -c 'import math_verify'"
            )
        print(json.dumps([answer, gold]), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            self.process.wait()
        return json.loads(reply or "null")

    def close(self) -> None:
        self.process.kill()
        with suppress(OSError, ValueError):
            self.process.communicate()


@atexit.register
def _close_all() -> None:
    while _idle:
        _idle.pop().close()


if hasattr(os, "register_at_fork"):  # A forked child must not share its parent's pipes.
    os.register_at_fork(after_in_child=_idle.clear)


class _TimeIsUp(BaseException):
    """Not an Exception, which SymPy and math-verify would swallow."""


@contextmanager
def _limit(seconds: float) -> Iterator[None]:
    """Count CPU time where the platform can, so that a busy machine changes no verdict."""
    if not hasattr(signal, "setitimer"):
        faulthandler.dump_traceback_later(seconds, exit=True)  # A watchdog that needs no GIL.
        yield
        faulthandler.cancel_dump_traceback_later()
        return

    def interrupt(*_: object) -> None:
        raise _TimeIsUp

    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    signal.setitimer(signal.ITIMER_PROF, seconds + 0.5)  # Ends a process that is stuck in C.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)


def _far_apart(gold: Any, answer: Any) -> bool:
    """math-verify's tolerances are absolute, so that it takes any two tiny numbers for equal."""
    with suppress(AttributeError, TypeError):  # They are not two numbers.
        ratio = abs(complex((answer.doit() / gold.doit()).evalf()))
        return abs(ratio - 1) > 1e-5
    return False


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A notebook interrupts its whole process group.
    from math_verify import LatexExtractionConfig, parse, verify

    config = [LatexExtractionConfig(boxed_match_priority=0)]
    print("ready", flush=True)
    for line in sys.stdin:
        verdict = None
        with suppress(_TimeIsUp), _limit(_SECONDS):
            boxes = [rf"\boxed{{{text}}}" for text in json.loads(line)]
            places = min(max([6, *map(len, re.findall(r"\.(\d+)", line))]), 12)
            answer, gold = (parse(box, config, parsing_timeout=None) for box in boxes)
            equal = verify(gold, answer, places, numeric_precision=100, timeout_seconds=None)
            verdict = bool(equal) and not _far_apart(gold[0], answer[0])
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    _serve()
