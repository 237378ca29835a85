"""Calls users' functions away from the event loop that feeds the sampler."""

import asyncio
import concurrent.futures
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any


async def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A plain function gets a thread, which cannot be stopped. Async ones share a second event loop."""
    if inspect.iscoroutinefunction(function):
        result = function(*args, **kwargs)
    else:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        work = functools.partial(function, *args, **kwargs)
        threading.Thread(target=_fulfil, args=(future, work), daemon=True).start()
        result = await asyncio.wrap_future(future)
    if inspect.isawaitable(result):
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_awaited(result), _users_loop()))
    return result


def taken(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `offered` arguments that `function` names."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in parameters}


def _fulfil(future: concurrent.futures.Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(_ordinary(error))


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:
        raise _ordinary(error) from None


def _ordinary(error: BaseException) -> Exception:
    """`SystemExit` would end an event loop, and a future cannot hold `StopIteration`."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(repr(error)).with_traceback(error.__traceback__)


@functools.cache
def _users_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="treadle-users", daemon=True).start()
    return loop
