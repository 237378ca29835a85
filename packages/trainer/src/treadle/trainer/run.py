"""`Run`: everything around an app's loop, from the checks at the start to the final model."""

import contextlib
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Protocol

import transformers

from treadle.engines import EngineOptions, TrainOptions
from treadle.protocol import DataProto, UserError
from treadle.rollout import RewardPool
from treadle.trainer.checkpoints import Checkpoints
from treadle.trainer.cluster import EngineHandle, LocalCluster, Role
from treadle.trainer.config import Config, Needs, as_plain, as_yaml
from treadle.trainer.data import Inputs, read_inputs
from treadle.trainer.episodes import Episode, Episodes
from treadle.trainer.folder import RunFolder, replacing
from treadle.trainer.metrics import StepMetrics, training_metrics, validation_metrics
from treadle.trainer.progress import Display
from treadle.trainer.scoring import Scorer
from treadle.trainer.stream import Stream


@contextlib.asynccontextmanager
async def open_run(config: Config, needs: Needs) -> AsyncIterator["Run"]:
    """Checks the folder, the reward and every row of the data. No weights have loaded when it yields."""
    folder = RunFolder(config.run.dir)
    transformers.logging.disable_progress_bar()
    async with RewardPool(config.reward) as rewards:
        with Display() as display:
            inputs = read_inputs(
                config, needs.columns, display.say, needs_answer="ground_truth" in rewards.required
            )
            with folder.locked():
                yield Run(config, needs, inputs, Scorer(rewards, display.warn), folder, display)


class Stateful(Protocol):
    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class Run:
    """Make the engines with `engine`, then train on each of `batches`."""

    def __init__(
        self,
        config: Config,
        needs: Needs,
        inputs: Inputs,
        scorer: Scorer,
        folder: RunFolder,
        display: Display,
    ) -> None:
        self._config = config
        self._needs = needs
        self._inputs = inputs
        self._scorer = scorer
        self._folder = folder
        self._display = display
        self._metrics = StepMetrics()
        self._cluster = LocalCluster(config, self._metrics)
        self._trained: dict[str, EngineHandle] = {}
        self._checkpoints = Checkpoints(folder.path / "checkpoints", config.run.keep_checkpoints)
        self._identity = {"config": as_plain(config), "prompts": inputs.train.fingerprint()}
        self._resumed = self._checkpoints.latest()
        if self._resumed:
            self._resumed.check_continues(**self._identity)
        elif (folder.path / "model").exists():
            raise UserError(
                f"run.dir: {folder.path} holds a finished run with no checkpoint. Set another run.dir."
            )
        self.step = self._resumed.state["step"] if self._resumed else 0
        self._planned_steps = 0  # the span of the learning rate's schedule
        self._kept: dict[str, Stateful] = {}

    async def engine(self, role: Role, options: EngineOptions) -> EngineHandle:
        """An engine from `model`. One that trains is checkpointed, and resumes; a frozen one never moves."""
        if not isinstance(options, TrainOptions):
            return await self._cluster.engine(role, options, lambda: None)
        engine = await self._cluster.engine(
            role, options, lambda: options.lr_at(self.step, self._planned_steps)
        )
        self._trained[role] = engine
        if self._resumed:
            await self._resumed.load(role, engine)
        return engine

    def keep(self, name: str, part: Stateful) -> None:
        """Puts the JSON state of `part` in each checkpoint, and restores it now if the run resumes."""
        self._kept[name] = part
        if self._resumed:
            part.restore(self._resumed.state["parts"][name])

    @property
    def seed(self) -> int:
        """A seed for this step, which is the same after a resume."""
        return self._config.run.seed << 32 | self.step

    def log(self, metrics: Mapping[str, float]) -> None:
        self._metrics.log(metrics)

    async def batches(self, actor: EngineHandle) -> AsyncIterator[DataProto]:
        """The scored responses of each step.

        After each one it gives `actor`'s weights to the sampler, validates, writes the metrics and
        saves. After the last it exports `actor`.
        """
        options = self._config.run
        sampler = await self._cluster.sampler(self._inputs.longest)
        for engine in reversed(self._trained.values()):
            await engine.place_optimizer()
        player = Episodes(sampler, self._scorer, self._inputs.tokenizer)
        stream = Stream(self._config, self._needs, self._inputs.train, player)
        from_the_start = stream.last_step(0)
        self.keep("stream", stream)
        total = stream.last_step(self.step)
        # They differ only after a resume, if groups were filtered out or keys have changed.
        self._planned_steps = max(from_the_start, total)
        await self._begin(total, stream, actor, player)

        while self.step < total:
            self.step += 1
            start = time.perf_counter()
            with self._metrics.timing("gen"):
                batch, episodes = await stream.next()
            total = stream.last_step(self.step)
            if len(batch):
                yield batch
            await stream.publish(actor, self.step)
            self.log(training_metrics(episodes, len(batch), time.perf_counter() - start))
            self.log({"training/epoch": stream.epoch})
            if options.samples_per_step:
                self._write_samples("train", episodes[: options.samples_per_step])
            if self._due(options.eval_every, total):
                await self._validate(player)
            self._write_metrics(total)
            if self._due(options.save_every, total):
                parts = {name: part.state() for name, part in self._kept.items()}
                await self._checkpoints.save(self.step, self._trained, {"parts": parts, **self._identity})
        await self._export(actor)

    async def _begin(self, total: int, stream: Stream, actor: EngineHandle, player: Episodes) -> None:
        self._folder.begin(as_yaml(self._config), self.step if self._resumed else None)
        dtype = str(self._cluster.dtype).removeprefix("torch.")
        self._display.say(
            f"Training {self._config.model.path} on {self._cluster.device} in {dtype}, for {total} steps."
        )
        await stream.publish(actor, self.step)
        self._metrics.take()
        self.log(self._inputs.dropped)
        if self._resumed:
            self._display.say(f"Resumed from {self._resumed.path}.")
            if self.step >= total:
                self._display.say("It has no steps left: raise run.steps to go on, or set another run.dir.")
        elif self._inputs.val:
            await self._validate(player)
            self._write_metrics(total)

    def _due(self, every: int, total: int) -> bool:
        return self.step == total or (every > 0 and self.step % every == 0)

    async def _validate(self, player: Episodes) -> None:
        if not self._inputs.val:
            return
        config, prompts = self._config, dict(enumerate(self._inputs.val))
        with self._metrics.timing("testing"):
            seed = ("validation", config.run.seed)
            episodes = await player.play(prompts, [config.validation_sampling] * config.validation.n, seed)
        self._scorer.end_round(training=False)
        self.log(validation_metrics(episodes, config.validation.n))
        self._write_samples("val", episodes)

    def _write_metrics(self, total: int) -> None:
        metrics = self._metrics.take()
        self._folder.write_metrics(self.step, metrics)
        self._display.step(self.step, total, metrics)

    def _write_samples(self, split: str, episodes: Sequence[Episode]) -> None:
        self._folder.write_samples(
            split, self.step, (episode.as_sample(self._inputs.tokenizer) for episode in episodes)
        )

    async def _export(self, actor: EngineHandle) -> None:
        with replacing(self._folder.path / "model") as draft:
            await actor.export(draft)
            self._inputs.tokenizer.save_pretrained(draft)
        self._display.say(f"The trained model is in {self._folder.path / 'model'}.")
