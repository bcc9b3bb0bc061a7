"""Holding back Ctrl-C, or a notebook's interrupt, while something must not be cut in half."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Raise an interrupt only when the block has ended. A second one is raised at once."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    held: list[tuple[Any, ...]] = []

    def hold(*arguments: Any) -> None:
        if held:
            previous(*arguments)
        held.append(arguments)
        logging.getLogger("workbench").warning(
            "Stopping after this step. Interrupt again to force."
        )

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        previous(*held[0])
