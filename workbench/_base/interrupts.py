"""Holding back Ctrl-C, or a notebook's interrupt, while something must not be cut in half."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def uninterrupted(
    notice: str | None = None, *, second_forces: bool = True
) -> Iterator[list[Callable[[], Any]]]:
    """Deliver an interrupt only when the block has ended.

    Args:
        notice: A warning to log when an interrupt is held back.
        second_forces: Deliver a second interrupt at once.

    Yields:
        A list that holds the waiting interrupt, if there is one. A long block can test the list
        and end early, or deliver the interrupt at a safe point with ``waiting.pop()()``.
    """
    waiting: list[Callable[[], Any]] = []
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield waiting
        return

    def hold(*arguments: Any) -> None:
        if not waiting:
            waiting.append(partial(previous, *arguments))
            if notice:
                logging.getLogger("workbench").warning(notice)
        elif second_forces:
            waiting.pop()()

    signal.signal(signal.SIGINT, hold)
    try:
        yield waiting
    finally:
        signal.signal(signal.SIGINT, previous)
    if waiting:
        waiting.pop()()
