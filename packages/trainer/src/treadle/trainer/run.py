"""`Run`: everything around an app's loop, from the checks at the start to the final model."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from treadle.engines import EngineOptions, TrainOptions
from treadle.protocol import DataProto
from treadle.trainer import storage
from treadle.trainer.checkpoints import Checkpoints, Stateful
from treadle.trainer.cluster import Cluster, EngineHandle, RankLost, Role, open_cluster, prepare_process
from treadle.trainer.config import RunConfig
from treadle.trainer.episodes import Episodes
from treadle.trainer.feed import Feed, Measure
from treadle.trainer.folder import replacing
from treadle.trainer.record import Record
from treadle.trainer.restarts import began
from treadle.trainer.stopping import StopRequest
from treadle.trainer.warming import warm_heap

# `treadle check` sets it. It makes what an app gets in place of a `Run`, from a feed that has been read.
STAND_IN: contextvars.ContextVar[Callable[[Feed], Awaitable[Any]]] = contextvars.ContextVar("stand_in")


@contextlib.asynccontextmanager
async def open_with(config: RunConfig, feed: Feed) -> AsyncIterator["Run"]:
    """Checks the folder, the feed and the cluster. No weights have loaded when it yields."""
    await prepare_process(config)
    minutes = config.run.max_minutes
    deadline = began() + 60 * minutes if minutes else None
    config.check_layouts()
    async with contextlib.AsyncExitStack() as cleanup:
        record = Record(config, cleanup)
        if stand_in := STAND_IN.get(None):
            await feed.read(record, cleanup)
            yield await stand_in(feed)
            return
        checkpoints: Checkpoints

        async def read() -> Episodes | None:
            nonlocal checkpoints
            await feed.read(record, cleanup)
            cleanup.enter_context(record.folder.locked())
            checkpoints = Checkpoints(config, feed.inputs.train)
            return feed.player

        warm_heap(config)
        cluster = await cleanup.enter_async_context(open_cluster(config, record.display.say, read))
        await feed.place(cluster)
        await checkpoints.check_seen(cluster, 60 * config.cluster.wait_minutes)
        cleanup.push_async_exit(checkpoints.on_exit)
        run = Run(config, feed, record, checkpoints, cluster, cleanup, deadline)
        try:
            yield run
        except RankLost as loss:
            loss.saved = checkpoints.step
            if run.signalled:  # a scheduler ends all of a job's processes at once, and wants no restart
                raise asyncio.CancelledError from None
            raise


class Run:
    """Make the engines with `engine`, then train on each of `batches`."""

    def __init__(
        self,
        config: RunConfig,
        feed: Feed,
        record: Record,
        checkpoints: Checkpoints,
        cluster: Cluster,
        cleanup: contextlib.AsyncExitStack,
        deadline: float | None,
    ) -> None:
        self._config = config
        self._feed = feed
        self._record = record
        self._checkpoints = checkpoints
        self._cluster = cluster
        self._cleanup = cleanup
        self._deadline = deadline
        self.inputs = feed.inputs
        self.step = checkpoints.step
        self._stop: StopRequest | None = None
        self._planned_steps = 0  # the span of the learning rate's schedule

    async def engine(self, role: Role, options: EngineOptions, **own: Any) -> EngineHandle:
        """One that trains is checkpointed, and resumes; a frozen one never moves.

        Args:
            own: arguments of `Engine`, such as `model` and `head`, in place of the run's.
        """
        config, trains = self._config, isinstance(options, TrainOptions)
        settings: dict[str, Any] = {"model": config.model, "head": "value" if role == "critic" else "logp"}
        if sampler := config.sampler:
            settings |= {
                "temperature": sampler.temperature,
                "replay": role == "actor" and sampler.router_replay,
                "merges": sampler.backend != "native",
            }

        def rate() -> float | None:
            return (
                options.lr_at(self.step, self._planned_steps) if isinstance(options, TrainOptions) else None
            )

        ranks, metrics = self._cluster.ranks[config.cluster.home_of(role)], self._record.metrics
        engine = EngineHandle(role, options, self._cluster, ranks, metrics, rate, self._feed.make_room)
        await engine.start(settings | own)
        await self._checkpoints.add_engine(role, engine, trains=trains)
        return engine

    def keep(self, name: str, part: Stateful) -> None:
        """Puts the JSON state of `part` in each checkpoint, and restores it now if the run resumes."""
        self._checkpoints.add_part(name, part)

    @property
    def seed(self) -> int:
        """A seed for this step, which is the same after a resume."""
        return self._config.run.seed << 32 | self.step

    @property
    def signalled(self) -> bool:
        return self._stop is not None and self._stop.signalled

    def log(self, metrics: Mapping[str, float]) -> None:
        self._record.metrics.log(metrics)

    async def batches(self, actor: EngineHandle, measure: Measure | None = None) -> AsyncIterator[DataProto]:
        """The batch of each step.

        After each one it gives `actor`'s weights to any sampler, validates, writes the metrics and
        saves. After the last it exports `actor`. If it is asked to stop, it saves and raises `Stopped`.
        """
        feed = self._feed
        from_the_start = await feed.start(self._checkpoints)
        total = feed.last_step(self.step)
        # They differ only after a resume, if groups were filtered out or keys have changed.
        self._planned_steps = max(from_the_start, total)
        await self._begin(total, measure)

        stop = self._stop = self._cleanup.enter_context(StopRequest())
        while self.step < total and not stop.reason.done():
            start = time.perf_counter()
            if (batch := await stop.unless_asked(feed.next(self.step + 1))) is None:
                break
            self.step += 1
            total = feed.last_step(self.step)
            if len(batch):
                yield batch
            await feed.end_step(self.step, start)
            every = self._config.run.eval_every
            due = self.step == total or (every and self.step % every == 0)
            score = await self._validate(measure) if due else None
            self._record.end_step(self.step, total)
            await self._checkpoints.save_if_due(self.step, score)
            if self._deadline:  # only after a first step, or a job could be requeued for ever
                stop.ask_at(self._deadline)
                self._deadline = None

        await feed.close()
        await self._checkpoints.save(self.step)
        if self.step < total:
            raise stop.reason.result()
        await self._export(actor)

    async def _begin(self, total: int, measure: Measure | None) -> None:
        resumed, say = self._checkpoints.resumed, self._record.display.say
        for engine in reversed(self._checkpoints.trained.values()):
            await engine.place_optimizer()
        self._record.begin(self.step if resumed else None)
        ranks = self._cluster.ranks["actor"].workers
        device, dtype = await ranks[0].describe()
        devices = f"{len(ranks)} ranks of {device.type}" if len(ranks) > 1 else device
        self._checkpoints.dtype = str(dtype).removeprefix("torch.")
        where = f"{devices} in {self._checkpoints.dtype}"
        say(f"Training {self._config.model.path} on {where}, for {total} step{'s' * (total != 1)}.")
        await self._feed.publish(self.step)
        self._record.metrics.take()
        self.log(self.inputs.dropped)
        if resumed:
            say(f"Resumed from {resumed.path}.")
            if self.step >= total:
                say("It has no steps left: raise run.steps to go on, or set another run.dir.")
        elif self.inputs.val:
            await self._validate(measure)
            self._record.end_step(self.step, total)

    async def _validate(self, measure: Measure | None) -> float | None:
        if not self.inputs.val:
            return None
        with self._record.metrics.timing("testing", alone=True):
            return await self._feed.validate(self.step, measure)

    async def _export(self, actor: EngineHandle) -> None:
        model = self._record.folder.path / "model"
        with replacing(model) as draft:
            if self._config.run.checkpoints:  # the ranks may not see run.dir
                parcel = f"{self._checkpoints.shelf.place}/.step_export"
                storage.delete(parcel)
                await actor.export(parcel)
                storage.download(parcel, draft)
                storage.delete(parcel)
            else:
                await actor.export(str(draft))
            self._feed.complete(draft)
        self._record.display.say(f"The trained model is in {model}.")
