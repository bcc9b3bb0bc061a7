"""Wait for coroutines from ordinary code, also inside a notebook's running event loop."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_THREAD = "workbench-coroutines"


def _loop() -> asyncio.AbstractEventLoop:
    # One loop for the life of the process: clients and semaphores belong to the first they meet.
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
        return _loops[os.getpid()]


async def _guarded(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except (SystemExit, KeyboardInterrupt) as error:  # In a task, these would stop the loop.
        return None, error


def wait_for(awaitable: Awaitable[T]) -> T:
    """Block until `awaitable` has its result. An interrupt cancels it."""
    if threading.current_thread().name == _THREAD:  # The loop cannot wait for itself.
        with ThreadPoolExecutor(1) as pool:
            result, error = pool.submit(asyncio.run, _guarded(awaitable)).result()
    else:
        future = asyncio.run_coroutine_threadsafe(_guarded(awaitable), _loop())
        try:
            while not wait([future], timeout=0.2).done and not future.cancelled():
                pass  # On Windows, only a wait with a timeout can be interrupted.
            result, error = future.result()
        finally:
            future.cancel()
    if error is not None:
        raise error
    return result


async def together(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await all at once. The first failure cancels the rest."""

    async def one(awaitable: Awaitable[T]) -> T:
        result, error = await _guarded(awaitable)
        if error is not None:
            raise RuntimeError(f"A coroutine raised {error!r}.") from error
        return result

    tasks = [asyncio.ensure_future(one(awaitable)) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
