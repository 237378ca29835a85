"""An app as one call, for scripts and notebooks."""

import asyncio
import concurrent.futures
import contextlib
import json
import signal
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.protocol import UserError
from treadle.trainer.config import fit_to_show
from treadle.trainer.stopping import LISTENING, StopRequest
from treadle.trainer.values import config_of
from treadle.trainer.verl import refuse_checkpoint


@dataclass(frozen=True)
class Result:
    """What a run has written."""

    dir: Path
    model: Path  # the folder for `from_pretrained`
    metrics: list[dict[str, float | None]] = field(repr=False)  # of each step


def as_function(schema: type, app: Callable[[Any], Coroutine[Any, Any, None]]) -> Callable[..., Result]:
    def run(*settings: str | Mapping[str, Any], config: str | Path | None = None, **sections: Any) -> Result:
        """Trains to the end, or resumes. A fault in the arguments or the data raises `UserError`.

        Args:
            settings: `"actor.lr=1e-5"`, or dicts such as `{"actor.lr": 1e-5}`.
            config: a YAML file, which the other arguments override.
            sections: dicts, such as `actor={"lr": 1e-5}`. `model`, `data`, `reward` and `run` also take
                the value of `model.path`, `data.train`, `reward.function` and `run.dir`.
        """
        whole: Any = None
        try:
            whole = config_of(schema, Path(config) if config else None, [*settings, sections])
            refuse_checkpoint(whole.model.path)
            _finish(app(whole))
        except UserError as error:
            error.args = (fit_to_show(str(error), whole),)  # a notebook keeps what it shows
            raise
        lines = (whole.run.dir / "metrics.jsonl").read_text().splitlines()
        return Result(whole.run.dir, whole.run.dir / "model", list(map(json.loads, lines)))

    return run


def _finish(work: Coroutine[Any, Any, None]) -> None:
    """A notebook's thread has an event loop already, so there `work` gets a thread of its own."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        in_loop = False
    else:
        in_loop = True
    if not in_loop:
        asyncio.run(work)
        return
    started: concurrent.futures.Future[asyncio.Task[None]] = concurrent.futures.Future()
    listening: list[StopRequest] = []

    async def watched() -> None:
        LISTENING.set(listening)
        started.set_result(task := asyncio.create_task(work))
        await task

    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # its end waits until the run has let go
        done = thread.submit(asyncio.run, watched())
        try:
            try:
                done.result()
            except KeyboardInterrupt:  # as with Ctrl-C, the first one saves
                if not (requests := list(listening)):
                    raise
                requests[0].on_signal(signal.SIGINT)
                done.result()
        except KeyboardInterrupt:
            with contextlib.suppress(RuntimeError):  # the loop has just closed
                started.result().get_loop().call_soon_threadsafe(started.result().cancel)
            raise
