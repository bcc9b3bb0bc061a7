"""Signals that ask a process to stop: Ctrl-C, a scheduler's SIGTERM and a terminal's SIGHUP."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def exiting_cleanly() -> Iterator[None]:
    """In this block, a signal that would end the process at once raises ``SystemExit`` instead.

    The exit status is the shell's usual 128 + the signal's number. A signal that is ignored, or
    has a handler, is left as it is.
    """
    stopping = False

    def stop(number: int, frame: Any) -> None:
        nonlocal stopping
        if not stopping:  # Launchers pass signals on, so one request may arrive several times.
            stopping = True
            raise SystemExit(128 + number)

    with _handling(stop, lambda handler: handler == signal.SIG_DFL):
        yield


@contextmanager
def uninterrupted(
    notice: str | None = None, *, second_forces: bool = True
) -> Iterator[list[partial[Any]]]:
    """Deliver a signal to its handler only when the block has ended.

    Args:
        notice: A warning to log when a signal is held back.
        second_forces: Deliver a second Ctrl-C at once.

    Yields:
        A list that holds the waiting signal, if there is one. A long block can test the list
        and end early, or deliver the signal at a safe point with ``waiting.pop()()``.
    """
    waiting: list[partial[Any]] = []

    def hold(number: int, frame: Any) -> None:
        if not waiting and notice:
            logging.getLogger("workbench").warning(notice)
        if not waiting or number != signal.SIGINT:
            waiting[:] = [partial(previous[number], number, frame)]
        elif second_forces:
            waiting.pop()()

    previous: dict[int, Any] = {}
    try:
        with _handling(hold, callable, previous):
            yield waiting
    except Exception:
        if waiting:  # The request to stop outranks the error, which stays in the traceback.
            waiting.pop()()
        raise
    if waiting:
        waiting.pop()()


@contextmanager
def _handling(
    handler: Callable[[int, Any], None],
    replaces: Callable[[Any], bool],
    previous: dict[int, Any] | None = None,
) -> Iterator[None]:
    """Put a handler in place of those that ``replaces`` accepts. Only the main thread has any."""
    previous = {} if previous is None else previous
    try:
        for number in STOPS if threading.current_thread() is threading.main_thread() else ():
            if replaces(found := signal.getsignal(number)):
                previous[number] = found
                signal.signal(number, handler)
        yield
    finally:
        for number, found in previous.items():
            if signal.getsignal(number) is handler:  # The block may have set a handler to keep.
                signal.signal(number, found)
