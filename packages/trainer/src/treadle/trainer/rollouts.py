"""The feed of a run that samples its responses, and scores them."""

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from treadle.engines import models
from treadle.protocol import DataProto, Sampling, UserError
from treadle.trainer.batching import Group, join_groups
from treadle.trainer.checkpoints import Checkpoints
from treadle.trainer.cluster import Cluster, Samplers
from treadle.trainer.config import Config, Needs
from treadle.trainer.data import Conversations, Prompt, read_tokenizer
from treadle.trainer.episodes import Episodes
from treadle.trainer.feed import Feed, Measure
from treadle.trainer.metrics import training_metrics, validation_metrics
from treadle.trainer.record import Record
from treadle.trainer.report.illnesses import SAME_REWARDS
from treadle.trainer.run import Run, open_with
from treadle.trainer.samples import Sample, plain_samples, trained_samples
from treadle.trainer.scoring import RewardWatch
from treadle.trainer.stream import Stream
from treadle.trainer.tasks import all_of


def open_run(config: Config, needs: Needs) -> contextlib.AbstractAsyncContextManager[Run]:
    """Checks the folder, the reward, the data and the cluster. No weights have loaded when it yields."""
    return open_with(config, Rollouts(config, needs))


class Rollouts(Feed):
    def __init__(self, config: Config, needs: Needs) -> None:
        self._config = config
        self._needs = needs

    async def read(self, record: Record, cleanup: contextlib.AsyncExitStack) -> None:
        config, needs = self._config, self._needs
        self._record, self._cleanup = record, cleanup
        self.player = await cleanup.enter_async_context(Episodes(config, read_tokenizer(config)))
        self._watch = RewardWatch(record.display.warn, agent=config.agent.enabled)
        self.inputs = await self.player.read_inputs(record.display.say, needs)
        self._needs = replace(
            needs,
            routes=config.rollout.router_replay,
            images=self.inputs.processor is not None,
            bulk=(*needs.bulk, "routes", "images"),
        )
        if needs.answers:
            self._check_answers()

    def _check_answers(self) -> None:
        """They are trained on as responses, and no limit on sampling bounds them."""
        conversations = Conversations(self._config, self.inputs.tokenizer)
        context = models.context_length(models.load_config(self._config.model)) or math.inf
        for prompt in self.inputs.train.prompts:
            if (size := len(prompt.tokens) + len(conversations.answer(prompt))) > context:
                raise UserError(
                    f"{prompt.place}: the prompt and its answer have {size:,} tokens, over the model's "
                    f"context ({context:,}). Shorten the row, or remove it."
                )

    async def place(self, cluster: Cluster) -> None:
        self._samplers = Samplers(self._config, cluster, self._record.display.warn)
        self._cleanup.push_async_callback(self._samplers.aclose)

    async def start(self, checkpoints: Checkpoints) -> int:
        await self._samplers.start(self.inputs)
        self._stream = Stream(self._config, self._needs, self.inputs.train, self._play_to_train)
        self._cleanup.push_async_callback(self.close)
        steps = self._stream.last_step(0)
        checkpoints.add_part("stream", self._stream)
        return steps

    def last_step(self, step: int) -> int:
        return self._stream.last_step(step)

    async def next(self, step: int) -> DataProto:
        with self._record.metrics.timing("gen"):
            batch, self._episodes = await self._stream.next(step)
        self._watch.end_round(training=True)
        self._batch = batch  # the app adds the advantages to it
        return batch

    async def make_room(self) -> None:
        await self._samplers.make_room()

    async def publish(self, version: int) -> None:
        with self._record.metrics.timing("update_weights"):
            await self._samplers.publish(version)

    async def end_step(self, step: int, began: float) -> None:
        await self.publish(step)
        batch = self._batch
        del self._batch  # it is large, and the next is on its way
        metrics = training_metrics(self._episodes, len(batch), step - 1, time.perf_counter() - began)
        if not self._config.has_reward:
            of_reward = ("critic/score/", SAME_REWARDS)
            metrics = {name: value for name, value in metrics.items() if not name.startswith(of_reward)}
        self._record.metrics.log(metrics | {"training/epoch": self._stream.epoch})
        if count := self._config.run.samples_per_step:
            samples = trained_samples(self._episodes, batch, count, self.inputs.tokenizer.decode)
            self._write_samples("train", step, samples)

    async def validate(self, step: int, measure: Measure | None) -> float | None:
        """The score is the mean reward of all responses that have one, or without a reward `measure`'s."""
        config, log = self._config, self._record.metrics.log
        samplings, seed = [config.validation_sampling] * config.validation.n, ("validation", config.run.seed)
        needs = Needs(images=self._needs.images, bulk=self._needs.bulk)
        groups = await all_of(
            self._play(group, prompt, samplings, seed, needs if measure else None)
            for group, prompt in enumerate(self.inputs.val)
        )
        episodes = [outcome for group in groups for outcome in group.outcomes]
        self._watch.end_round(training=False)
        self._write_samples("val", step, plain_samples(episodes, self.inputs.tokenizer.decode))
        score = None
        if measure:
            sources = defaultdict(list)
            for group in groups:
                sources[group.outcomes[0].prompt.data_source].append(group)
            metrics, score = await measure.over((name, join_groups(part)) for name, part in sources.items())
            log(metrics)
            await self._samplers.publish(step)  # it wakes those that made room for the engines
        if not config.has_reward:
            return score
        log(validation_metrics(episodes, config.validation.n))
        scores = [episode.score["score"] for episode in episodes if episode.score]
        return statistics.fmean(scores) if scores else None

    async def close(self) -> None:
        await self._stream.close()

    async def _play_to_train(
        self, number: int, prompt: Prompt, samplings: Sequence[Sampling], seed: object, needs: Needs | None
    ) -> Group:
        """Twice the groups that samples/ takes send their tokens, since some are filtered out or late."""
        run = self._config.run
        if needs and number % run.prompts_per_step < 2 * math.ceil(
            run.samples_per_step / self._config.rollout.n
        ):
            needs = replace(needs, transcripts=True)
        return await self._play(number, prompt, samplings, seed, needs)

    async def _play(
        self, number: int, prompt: Prompt, samplings: Sequence[Sampling], seed: object, needs: Needs | None
    ) -> Group:
        group = await self._samplers.play(number, prompt, samplings, seed, needs)
        self._watch.note(group.outcomes[: len(samplings)])  # not the data's own answer
        return group

    def _write_samples(self, split: str, step: int, samples: list[Sample]) -> None:
        unscored = {} if self._config.has_reward else {"reward": None}
        self._record.write_samples(split, step, (sample | unscored for sample in samples))
