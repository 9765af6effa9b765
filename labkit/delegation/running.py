"""Run a user's function to its end, whether it is plain, async or a generator.

Coroutines run on an event loop in another thread, so they also work where a loop is running, as in Jupyter.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any

from labkit.engine import StopRun
from labkit.engine.episodes import result_of


def run_to_end(
    function: Callable[[], Any], timeout: float | None = None, loop: asyncio.AbstractEventLoop | None = None
) -> Any:
    """With a `timeout` in seconds, a plain function runs in a thread too. Other episodes go on meanwhile."""
    if loop and loop is asyncio._get_running_loop():
        raise StopRun("That loop is waiting for this call. Use `await asyncio.to_thread(orchestrate, ...)`.")
    if timeout is None:
        result = _start(function)
        if not (inspect.isawaitable(result) or inspect.isasyncgen(result)):
            return result

    async def finish() -> Any:
        value = result if timeout is None else await asyncio.wrap_future(_in_thread(function))
        if inspect.isasyncgen(value):
            return [item async for item in value]
        return await value if inspect.isawaitable(value) else value

    future = asyncio.run_coroutine_threadsafe(asyncio.wait_for(finish(), timeout), loop or _own_loop())
    try:
        return result_of(future)
    finally:
        future.cancel()  # after an interrupt


def _start(function: Callable[[], Any]) -> Any:
    result = function()
    return list(result) if inspect.isgenerator(result) else result


def _in_thread(function: Callable[[], Any]) -> Future[Any]:
    """A thread of its own: calls that never return would fill a pool, and keep Python from exiting."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(_start(function))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@cache
def _own_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, as an async client is bound to the loop that it first ran on."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
