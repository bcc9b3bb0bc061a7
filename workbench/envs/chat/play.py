"""Call games so that one which raises, hangs or reseeds a global generator harms nothing else."""

import asyncio
import inspect
import os
import random
import threading
import types
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from workbench._base import random_state
from workbench.chat.sources import Row
from workbench.envs.blocking import abandon_loop, shared_loop


class Play:
    """One episode's game, with its own state of Python's, NumPy's and torch's global generators."""

    def __init__(self, name: str, row: Row) -> None:
        self.name, self.row, self.turn = name, row, 0
        self.game: Any = None
        self.running = False  # Its own code is executing, as opposed to awaiting something.
        self._generators: dict[str, Any] | None = None

    def __str__(self) -> str:
        when = f"turn {self.turn}" if self.turn else "its reset"
        return f"The game {self.name} with seed {self.row['seed']}, at {when},"

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        with random_state.preserved():
            if self._generators:
                random_state.restore_globals(self._generators)
            else:
                for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                    seed(self.row["seed"])
            try:
                self.running = True
                return function(*args)
            except (Exception, SystemExit) as error:
                if isinstance(error, StopIteration) and not args:  # A coroutine has returned.
                    raise
                raise RuntimeError(f"{self} raised {type(error).__name__}: {error}") from error
            finally:
                self.running, self._generators = False, random_state.global_states()

    async def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        try:
            return await self._resumed(awaitable.__await__())
        except KeyboardInterrupt as interrupt:  # Raised in a task, it would stop the event loop.
            return interrupt

    @types.coroutine
    def _resumed(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Other games run while this one waits, so it takes its generators back each time."""
        resume: Callable[[], Any] = steps.__next__
        while True:
            try:
                awaited = self.call(resume)
            except StopIteration as stop:
                return stop.value
            try:
                resume = partial(steps.send, (yield awaited))
            except (Exception, asyncio.CancelledError) as error:  # The game may want to catch it.
                resume = partial(steps.throw, error)


def call_each(
    plays: Sequence[Play], function: Callable[[Play], Any], timeout: float | None
) -> list[Any]:
    """``function(play)`` for each play in turn. Results that can be awaited then run together."""
    futures: dict[int, Future[Any]] = {}

    def result(play: Play, future: Future[Any]) -> Any:
        if not wait([future], timeout).done:
            # A coroutine that blocks holds up all the others, so it is the one to name.
            if blocking := [plays[i] for i in futures if plays[i].running]:
                play = blocking[0]
                abandon_loop()
            raise TimeoutError(
                f"{play} gave no answer in {timeout:g} seconds. If it needs longer, give GameEnv "
                "a larger timeout (--game-timeout)."
            )
        if isinstance(value := future.result(), KeyboardInterrupt):
            raise value
        return value

    def call(play: Play) -> Any:
        if timeout is None:
            return play.call(function, play)
        future: Future[Any] = Future()
        try:
            _game_thread(os.getpid()).put((future, partial(play.call, function, play)))
            return result(play, future)
        finally:
            if not future.done():  # That thread may never come back, so the next call gets another.
                _game_thread.cache_clear()

    with random_state.preserved(), ExitStack() as afterwards:
        results = list(map(call, plays))
        for i, value in enumerate(results):
            if inspect.isawaitable(value):
                waiting = plays[i].wait_for(value)
                futures[i] = asyncio.run_coroutine_threadsafe(waiting, shared_loop())
                afterwards.callback(futures[i].cancel)
        return [result(plays[i], futures[i]) if i in futures else r for i, r in enumerate(results)]


@cache
def _game_thread(pid: int) -> SimpleQueue[tuple[Future[Any], Callable[[], Any]]]:
    """The queue of the one thread that runs games. As a daemon, it cannot hold up Python's exit."""
    calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()

    def serve() -> None:
        for future, call in iter(calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=serve, name="workbench-games", daemon=True).start()
    return calls
