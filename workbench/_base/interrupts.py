"""Signals that ask a process to stop: Ctrl-C, a scheduler's SIGTERM and a terminal's SIGHUP."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def exiting_cleanly() -> Iterator[None]:
    """In this block, a signal that would end the process at once raises ``SystemExit`` instead.

    The exit status is the shell's usual 128 + the signal's number. A signal that is ignored, or
    has a handler, is left as it is.
    """
    status = 0

    def stop(number: int, frame: Any) -> None:
        nonlocal status
        if not status:  # Launchers pass signals on, so one request may arrive several times.
            raise SystemExit(status := 128 + number)

    with _handling(stop, lambda handler: handler == signal.SIG_DFL):
        try:
            yield
        except SystemExit as stopped:
            stopped.code = status or stopped.code  # Ray raises it anew, with the status 1.
            raise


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
def handlers_kept() -> Iterator[None]:
    """A block after which these signals have the handlers that they had before it."""
    with ExitStack() as stack:
        for number, found in _handlers().items():
            stack.callback(signal.signal, number, found)
        yield


def _handlers() -> dict[int, Any]:
    """The handlers that could be put back: Python's own, and only from the main thread."""
    stops = STOPS if threading.current_thread() is threading.main_thread() else ()
    return {n: found for n in stops if (found := signal.getsignal(n)) is not None}


@contextmanager
def _handling(
    handler: Callable[[int, Any], None],
    replaces: Callable[[Any], bool],
    previous: dict[int, Any] | None = None,
) -> Iterator[None]:
    """Put a handler in place of those that ``replaces`` accepts."""
    previous = {} if previous is None else previous
    try:
        for number, found in _handlers().items():
            if replaces(found):
                previous[number] = found
                signal.signal(number, handler)
        yield
    finally:
        for number, found in previous.items():
            if signal.getsignal(number) is handler:  # The block may have set a handler to keep.
                signal.signal(number, found)
