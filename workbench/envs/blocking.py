"""Wait for coroutines from ordinary code, also inside a notebook's running event loop."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_THREAD = "workbench-coroutines"


def shared_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole process: clients and semaphores belong to the first they meet."""
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
        return _loops[os.getpid()]


def abandon_loop() -> None:
    """Give later coroutines a new loop, because a call that may never return holds this one."""
    _loops.pop(os.getpid(), None)


async def _guarded(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except (SystemExit, KeyboardInterrupt) as error:  # In a task, these would stop the loop.
        return None, error


def resolved(value: Any) -> Any:
    """`value`, or its result if it can be awaited. An interrupt cancels the wait."""
    if not inspect.isawaitable(value):
        return value
    if threading.current_thread().name == _THREAD:  # The loop cannot wait for itself.
        with ThreadPoolExecutor(1) as pool:
            result, error = pool.submit(asyncio.run, _guarded(value)).result()
    else:
        future = asyncio.run_coroutine_threadsafe(_guarded(value), shared_loop())
        try:
            while not wait([future], timeout=0.2).done and not future.cancelled():
                pass  # On Windows, only a wait with a timeout can be interrupted.
            result, error = future.result()
        finally:
            future.cancel()
    if error is not None:
        raise error
    return result


def all_resolved(values: Iterable[Any]) -> list[Any]:
    """`resolved` for each value, with all awaited at once. The first failure cancels the rest."""
    values = list(values)
    return resolved(_together(values)) if any(map(inspect.isawaitable, values)) else values


async def _together(values: list[Any]) -> list[Any]:
    async def one(value: Any) -> Any:
        result, error = await _guarded(value) if inspect.isawaitable(value) else (value, None)
        if error is not None:
            raise RuntimeError(f"A coroutine raised {error!r}.") from error
        return result

    tasks = [asyncio.ensure_future(one(value)) for value in values]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
