"""Objects that live in processes of their own, and whose methods are called from this one."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.util import Finalize
from typing import Any

import torch

try:
    import cloudpickle
except ImportError as error:
    raise ImportError("Worker processes need cloudpickle: pip install cloudpickle") from error

from workbench._base.interrupts import uninterrupted
from workbench.envs.channel import Channel

_GRACE = 5.0  # Seconds that workers get to close their envs.
_starting = threading.Lock()


class WorkerError(RuntimeError):
    """A worker process raised or died. The message names it, with its traceback or exit code."""


def _serve(connection: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # An interrupt is the parent's to handle.
    torch.set_num_threads(1)
    channel, target = Channel(connection), None
    try:
        while True:
            data = connection.recv_bytes()
            try:
                method, args = channel.unpack(data)
                if target is None:
                    target, result = pickle.loads(args)(), None
                elif callable(method):
                    result = method(target, *args)
                else:
                    result = getattr(target, method)(*args)
                reply = channel.pack((result, None))
            except Exception:
                reply = channel.pack((None, traceback.format_exc()))
            connection.send_bytes(reply)
    except (EOFError, OSError):  # The parent has closed its end, or died.
        pass
    except SystemExit as stop:  # Python's own exit is slow, and the parent waits for the code.
        try:
            target.close()  # type: ignore[union-attr]
            sys.stdout.flush()
        finally:
            os._exit(stop.code if isinstance(stop.code, int) else int(stop.code is not None))
    finally:
        channel.close()
        if target is not None:
            target.close()


@contextmanager
def _without_main() -> Iterator[None]:
    """Keep new processes from running the user's script again, so that it needs no main guard."""
    with _starting:
        main = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main


def _stop(processes: list[Any], channels: list[Channel]) -> None:
    for channel in channels:
        channel.connection.close()
    deadline = time.monotonic() + _GRACE
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))
        if process.is_alive():
            process.kill()
            process.join()
    for channel in channels:
        channel.close()


class Workers:
    """A process for each of `makers`, holding the object that it makes, which has a `close`.

    There is no timeout, so a worker may be idle or slow for any time. One that dies is noticed
    within a second.
    """

    def __init__(self, makers: Sequence[Callable[[], Any]]) -> None:
        try:
            recipes = [cloudpickle.dumps(maker) for maker in makers]
        except Exception as error:
            raise TypeError(
                f"What a worker needs cannot be sent to it: {error}. Create open files, locks and "
                "the like inside the function that makes the env."
            ) from error
        self.processes: list[Any] = []
        self._channels: list[Channel] = []
        self._owing: set[int] = set()  # Workers whose last reply has not been read.
        self._mid_message = False  # Whether a message is partly sent or read.
        # This also runs at exit, before multiprocessing waits for its children.
        self.close = Finalize(self, _stop, (self.processes, self._channels), exitpriority=10)
        context = multiprocessing.get_context("spawn")
        try:
            for _ in makers:
                ours, theirs = context.Pipe()
                self._channels.append(Channel(ours))
                process = context.Process(target=_serve, args=(theirs,))
                with theirs, _without_main():
                    process.start()
                self.processes.append(process)
            self.call("start", dict(enumerate(recipes)))
        except BaseException:
            self.close()
            raise

    def call(self, method: str | Callable[..., Any], args: Mapping[int, Any]) -> dict[int, Any]:
        """Call a method, or a function of the object, in the workers that have `args`, at once."""
        if self._mid_message:
            self.close()
            raise WorkerError(
                "Repeated interrupts cut a message to a worker in two. Start new workers."
            )
        if not self.close.still_active():
            raise WorkerError("The workers have been closed. Start new ones.")
        with uninterrupted() as interrupt:
            self._replies(interrupt)  # Those to an interrupted call are dropped.
            packed = {i: self._channels[i].pack((method, each)) for i, each in args.items()}
            for i, data in packed.items():
                self._mid_message = True
                with suppress(OSError):  # A death is reported below, with its exit code.
                    self._channels[i].connection.send_bytes(data)
                self._owing.add(i)
                self._mid_message = False
            replies = self._replies(interrupt)
        results = {}
        for i in args:
            results[i], failure = self._channels[i].unpack(replies[i])
            if failure is not None:
                raise WorkerError(f"Worker {i} raised an error:\n\n{failure}")
        return results

    def _replies(self, interrupt: list[partial[Any]]) -> dict[int, bytes]:
        replies = {}
        while self._owing:
            if interrupt:  # No message is under way here, so it is safe to stop.
                interrupt.pop()()
            waiting = {self._channels[i].connection: i for i in self._owing}
            ready = wait(list(waiting), timeout=0.1)
            for connection in ready:
                i, self._mid_message = waiting[connection], True
                try:
                    replies[i] = connection.recv_bytes()  # type: ignore[union-attr]
                except (EOFError, OSError):
                    raise self._death(i) from None
                self._owing.remove(i)
                self._mid_message = False
            # A dead worker's own children may hold its pipe open.
            for i in () if ready else self._owing:
                if not self.processes[i].is_alive():
                    raise self._death(i)
        return replies

    def _death(self, i: int) -> WorkerError:
        self._mid_message = False
        self.processes[i].join(_GRACE)
        code = self.processes[i].exitcode
        for busy in self._owing:
            self.processes[busy].kill()
        self.close()
        return WorkerError(f"Worker {i} died with exit code {code}. The others have been closed.")
