"""Compare LaTeX answers with math-verify, in processes that end themselves when time is up.

SymPy can spend for ever on a short input, and math-verify's own time limit needs signals and the
main thread. This file is also the script that those processes run.
"""

import atexit
import faulthandler
import importlib.util
import json
import os
import re
import subprocess
import sys
import time
import warnings
from collections import deque
from contextlib import suppress

_SECONDS = 1.8
_idle: deque["_Worker"] = deque()


def latex_equal(answer: str, gold: str) -> bool:
    """Whether two LaTeX expressions are equal. False if that cannot be shown in time."""
    answer, gold = (
        re.sub(r"\\[][()](?<!\\\\.)|(?<!\\)\$", "", t).strip(" \n.") for t in (answer, gold)
    )
    words = re.sub(
        r"\\(?:text|begin|end)\w* ?\{[^{}]*\}|\\[a-zA-Z]+", "", f"{answer} {gold}"[:2000]
    )
    # math-verify would read a word as a product of letters, and pick one side of an "or".
    if len(answer + gold) > 2000 or re.search(r"(?!sqrt)\b[a-zA-Z]{4}", words):
        return False
    if re.search(r"\bor\b", answer) and not re.search(r"\bor\b|,|\\pm", gold):
        return False
    if importlib.util.find_spec("math_verify") is None:
        warnings.warn(
            "LaTeX answers are compared as text only. To compare them by value, install "
            "math-verify: pip install 'workbench[math]'.",
            stacklevel=1,
        )
        return False
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _Worker()
    try:
        verdict = worker.ask(answer, gold)
    except BaseException:
        worker.close()
        raise
    if verdict is None:
        worker.close()
        worker = _Worker()  # Started now, it is ready sooner.
        warnings.warn("A LaTeX answer took too long to check, and counts as wrong.", stacklevel=1)
    _idle.append(worker)
    return bool(verdict)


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
        start = time.monotonic()
        self.ready = self.ready or self.process.stdout.readline() == "ready\n"
        if not self.ready:
            raise RuntimeError(
                "math-verify failed to load. See why: python -c 'import math_verify'"
            )
        # A slow start eats into the limit, but must not make an easy answer wrong.
        seconds = max(_SECONDS - (time.monotonic() - start), 0.7)
        print(json.dumps([answer, gold, seconds]), file=self.process.stdin, flush=True)
        return {"True\n": True, "False\n": False}.get(self.process.stdout.readline())

    def close(self) -> None:
        self.process.kill()
        with suppress(OSError):
            self.process.communicate()


@atexit.register
def _close_all() -> None:
    while _idle:
        _idle.pop().close()


if hasattr(os, "register_at_fork"):  # A forked child must not share its parent's pipes.
    os.register_at_fork(after_in_child=_idle.clear)


def _serve() -> None:
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A notebook interrupts its whole process group.
    from math_verify import LatexExtractionConfig, parse, verify

    def equal(*texts: str) -> bool:
        config = [LatexExtractionConfig(boxed_match_priority=0)]
        answer, gold = (parse(rf"\boxed{{{text}}}", config, parsing_timeout=None) for text in texts)
        return bool(verify(gold, answer, timeout_seconds=None))

    equal(r"\frac{x}{\sqrt{2}}+1", "x")  # The first comparison loads much of SymPy.
    print("ready", flush=True)
    for line in sys.stdin:
        answer, gold, seconds = json.loads(line)
        # This watchdog needs no GIL, so it also ends a computation that is stuck in C.
        faulthandler.dump_traceback_later(seconds, exit=True)
        verdict = equal(answer, gold)
        faulthandler.cancel_dump_traceback_later()
        print(verdict, flush=True)


if __name__ == "__main__":
    _serve()
