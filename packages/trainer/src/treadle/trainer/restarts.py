"""Begins a run again from its last checkpoint when a training rank is lost."""

import asyncio
import contextvars
import functools
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from treadle.trainer.cluster import RankLost
from treadle.trainer.config import RunConfig, fit_to_show

C = TypeVar("C", bound=RunConfig)
App = Callable[[C], Coroutine[Any, Any, None]]

_BEGAN: contextvars.ContextVar[float] = contextvars.ContextVar("began")


def restarting(app: App[C]) -> App[C]:
    """Calls `app` again, up to `cluster.max_restarts` times from any one checkpoint."""

    @functools.wraps(app)
    async def run(config: C) -> None:
        limit, token = config.cluster.max_restarts, _BEGAN.set(began())
        restarts = saved = 0
        try:
            while True:
                try:
                    return await app(config)
                except RankLost as loss:
                    restarts, saved = 1 if loss.saved > saved else restarts + 1, max(saved, loss.saved)
                    if restarts > limit:
                        raise RankLost(f"{loss}\ncluster.max_restarts ({limit}) is used up.") from None
                    news = f"{loss}\nRestart {restarts} of {limit}, from the last checkpoint."
                    print(fit_to_show(news, config), file=sys.stderr)
        finally:
            _BEGAN.reset(token)

    return run


def began() -> float:
    """When the first attempt did, on the event loop's clock, so that a restart gains no time."""
    return _BEGAN.get(asyncio.get_running_loop().time())
