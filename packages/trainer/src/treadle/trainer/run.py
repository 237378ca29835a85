"""`Run`: everything around an app's loop, from the checks at the start to the final model."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

import transformers

from treadle.engines import EngineOptions, TrainOptions
from treadle.protocol import DataProto, Sampling
from treadle.trainer import storage
from treadle.trainer.batching import Group, Outcome
from treadle.trainer.checkpoints import Checkpoints, Stateful
from treadle.trainer.cluster import EngineHandle, RankLost, Role, Samplers, open_cluster
from treadle.trainer.config import Config, Needs, as_plain, as_yaml
from treadle.trainer.data import Prompt, read_inputs, read_tokenizer
from treadle.trainer.episodes import Episodes
from treadle.trainer.folder import RunFolder, replacing
from treadle.trainer.metrics import StepMetrics, training_metrics, validation_metrics
from treadle.trainer.progress import Display
from treadle.trainer.restarts import began
from treadle.trainer.scoring import RewardWatch
from treadle.trainer.stopping import StopRequest
from treadle.trainer.stream import Stream
from treadle.trainer.tasks import all_of


@contextlib.asynccontextmanager
async def open_run(config: Config, needs: Needs) -> AsyncIterator["Run"]:
    """Checks the folder, the reward, the data and the cluster. No weights have loaded when it yields."""
    transformers.logging.disable_progress_bar()
    config.check_layouts()
    async with Episodes(config, read_tokenizer(config)) as player, contextlib.AsyncExitStack() as cleanup:
        run = Run(config, needs, player, cleanup)
        await run.open_cluster(player)
        try:
            yield run
        except RankLost as loss:
            loss.saved = run.saved
            if run.signalled:  # a scheduler ends all of a job's processes at once, and wants no restart
                raise asyncio.CancelledError from None
            raise


class Run:
    """Make the engines with `engine`, then train on each of `batches`."""

    def __init__(
        self, config: Config, needs: Needs, player: Episodes, cleanup: contextlib.AsyncExitStack
    ) -> None:
        self._config = config
        self._cleanup = cleanup
        minutes = config.run.max_minutes
        self._deadline = began() + 60 * minutes if minutes else None
        self._folder = RunFolder(config.run.dir)
        self._display = cleanup.enter_context(Display())
        self._watch = RewardWatch(self._display.warn, agent=config.agent.enabled)
        self._inputs = read_inputs(
            config,
            needs.columns,
            self._display.say,
            needs_answer=player.needs_answer,
            tokenizer=player.tokenizer,
            tools=player.tools,
        )
        self._needs = replace(
            needs,
            routes=config.rollout.router_replay,
            images=self._inputs.processor is not None,
            bulk=(*needs.bulk, "routes", "images"),
        )
        cleanup.enter_context(self._folder.locked())
        self._checkpoints = Checkpoints(config.run, as_plain(config), self._inputs.train.fingerprint())
        self._metrics = StepMetrics()
        self.step = self._checkpoints.step
        self._stop: StopRequest | None = None
        self._planned_steps = 0  # the span of the learning rate's schedule

    async def open_cluster(self, player: Episodes) -> None:
        config, enter = self._config, self._cleanup.enter_async_context
        await player.check(self._inputs)
        self._cluster = await enter(open_cluster(config, player, self._display.say))
        self._samplers = await enter(contextlib.aclosing(Samplers(config, self._cluster, self._display.warn)))
        await self._checkpoints.check_seen(self._cluster, 60 * config.cluster.wait_minutes)
        self._cleanup.push_async_exit(self._checkpoints.on_exit)

    async def engine(self, role: Role, options: EngineOptions) -> EngineHandle:
        """An engine from `model`. One that trains is checkpointed, and resumes; a frozen one never moves."""

        def rate() -> float | None:
            return (
                options.lr_at(self.step, self._planned_steps) if isinstance(options, TrainOptions) else None
            )

        engine = EngineHandle(role, options, self._cluster, self._metrics, rate, self._samplers.make_room)
        await engine.start()
        await self._checkpoints.add_engine(role, engine, trains=isinstance(options, TrainOptions))
        return engine

    def keep(self, name: str, part: Stateful) -> None:
        """Puts the JSON state of `part` in each checkpoint, and restores it now if the run resumes."""
        self._checkpoints.add_part(name, part)

    @property
    def seed(self) -> int:
        """A seed for this step, which is the same after a resume."""
        return self._config.run.seed << 32 | self.step

    @property
    def saved(self) -> int:
        """The step of the newest checkpoint."""
        return self._checkpoints.step

    @property
    def signalled(self) -> bool:
        return self._stop is not None and self._stop.signalled

    def log(self, metrics: Mapping[str, float]) -> None:
        self._metrics.log(metrics)

    async def batches(self, actor: EngineHandle) -> AsyncIterator[DataProto]:
        """The scored responses of each step.

        After each one it gives `actor`'s weights to the sampler, validates, writes the metrics and
        saves. After the last it exports `actor`. If it is asked to stop, it saves and raises `Stopped`.
        """
        await self._samplers.start(self._inputs)
        stream = Stream(self._config, self._needs, self._inputs.train, self._play)
        self._cleanup.push_async_callback(stream.close)
        from_the_start = stream.last_step(0)
        self.keep("stream", stream)
        total = stream.last_step(self.step)
        # They differ only after a resume, if groups were filtered out or keys have changed.
        self._planned_steps = max(from_the_start, total)
        await self._begin(total)

        stop = self._stop = self._cleanup.enter_context(StopRequest())
        while self.step < total and not stop.reason.done():
            start = time.perf_counter()
            with self._metrics.timing("gen"):
                if (taken := await stop.unless_asked(stream.next(self.step + 1))) is None:
                    break
            batch, episodes = taken
            self._watch.end_round(training=True)
            self.step += 1
            total = stream.last_step(self.step)
            if len(batch):
                yield batch
            with self._metrics.timing("update_weights"):
                await self._samplers.publish(self.step)
            self.log(training_metrics(episodes, len(batch), self.step - 1, time.perf_counter() - start))
            self.log({"training/epoch": stream.epoch})
            await self._end_step(episodes, total)
            if self._deadline:  # only after a first step, or a job could be requeued for ever
                stop.ask_at(self._deadline)
                self._deadline = None

        await stream.close()
        await self._checkpoints.save(self.step)
        if self.step < total:
            raise stop.reason.result()
        await self._export(actor)

    async def _begin(self, total: int) -> None:
        resumed = self._checkpoints.resumed
        for engine in reversed(self._checkpoints.trained.values()):
            await engine.place_optimizer()
        self._folder.begin(as_yaml(self._config), self.step if resumed else None)
        ranks = self._cluster.ranks["actor"].workers
        device, dtype = await ranks[0].describe()
        devices = f"{len(ranks)} ranks of {device.type}" if len(ranks) > 1 else device
        where = f"{devices} in {str(dtype).removeprefix('torch.')}"
        self._display.say(f"Training {self._config.model.path} on {where}, for {total} steps.")
        await self._samplers.publish(self.step)
        self._metrics.take()
        self.log(self._inputs.dropped)
        if resumed:
            self._display.say(f"Resumed from {resumed.path}.")
            if self.step >= total:
                self._display.say("It has no steps left: raise run.steps to go on, or set another run.dir.")
        elif self._inputs.val:
            await self._validate()
            self._write_metrics(total)

    async def _end_step(self, episodes: Sequence[Outcome], total: int) -> None:
        options, score = self._config.run, None
        if options.samples_per_step:
            self._write_samples("train", episodes[: options.samples_per_step])
        if self._inputs.val and (
            self.step == total or (options.eval_every and self.step % options.eval_every == 0)
        ):
            score = await self._validate()
        self._write_metrics(total)
        await self._checkpoints.save_if_due(self.step, score)

    async def _validate(self) -> float | None:
        """Returns the mean score of all responses that have one."""
        config = self._config
        samplings, seed = [config.validation_sampling] * config.validation.n, ("validation", config.run.seed)
        with self._metrics.timing("testing"):
            groups = await all_of(
                self._play(group, prompt, samplings, seed, None)
                for group, prompt in enumerate(self._inputs.val)
            )
        episodes = [outcome for group in groups for outcome in group.outcomes]
        self._watch.end_round(training=False)
        self.log(validation_metrics(episodes, config.validation.n))
        self._write_samples("val", episodes)
        scores = [episode.score["score"] for episode in episodes if episode.score]
        return statistics.fmean(scores) if scores else None

    async def _play(
        self, number: int, prompt: Prompt, samplings: Sequence[Sampling], seed: object, needs: Needs | None
    ) -> Group:
        group = await self._samplers.play(number, prompt, samplings, seed, needs)
        self._watch.note(group.outcomes)
        return group

    def _write_metrics(self, total: int) -> None:
        metrics = self._metrics.take()
        self._folder.write_metrics(self.step, metrics)
        self._display.step(self.step, total, metrics)

    def _write_samples(self, split: str, episodes: Sequence[Outcome]) -> None:
        prompts = {episode.group: episode.prompt.tokens.tolist() for episode in episodes}
        texts = {group: self._inputs.tokenizer.decode(tokens) for group, tokens in prompts.items()}
        samples = (episode.as_sample(texts[episode.group]) for episode in episodes)
        self._folder.write_samples(split, self.step, samples)

    async def _export(self, actor: EngineHandle) -> None:
        with replacing(self._folder.path / "model") as draft:
            if self._config.run.checkpoints:  # the ranks may not see run.dir
                parcel = f"{self._checkpoints.shelf.place}/.step_export"
                storage.delete(parcel)
                await actor.export(parcel)
                storage.download(parcel, draft)
                storage.delete(parcel)
            else:
                await actor.export(str(draft))
            if self._inputs.processor:
                self._inputs.processor.save(draft)
            self._inputs.tokenizer.save_pretrained(draft)
        self._display.say(f"The trained model is in {self._folder.path / 'model'}.")
