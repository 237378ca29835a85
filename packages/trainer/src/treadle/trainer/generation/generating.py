"""Keeps the samplers busy until every prompt has its responses."""

import asyncio
import contextlib
import datetime
import math
import time
from collections.abc import Sequence

from treadle.trainer.batching import Outcome
from treadle.trainer.cluster import Cluster, RankLost, Samplers, open_cluster, prepare_process
from treadle.trainer.config import secrets_of
from treadle.trainer.data import Inputs, Prompt, read_tokenizer
from treadle.trainer.episodes import Episodes
from treadle.trainer.generation.identity import identity_of
from treadle.trainer.generation.journal import Journal, open_journal
from treadle.trainer.generation.options import GenerationConfig
from treadle.trainer.generation.output import OWN_COLUMNS, Output
from treadle.trainer.progress import Display
from treadle.trainer.scoring import RewardWatch
from treadle.trainer.tasks import as_they_end
from treadle.trainer.warming import warm_heap

_MOST_DEPTH = 8  # the episodes that are begun for each place in a sampler's batch
_SECONDS_BETWEEN_LINES = 15


async def write_generations(config: GenerationConfig) -> None:
    """Writes `config.output`, or what is missing of it. All checks come before any weights load."""
    await prepare_process(config)
    warm_heap(config)
    display = Display(secrets_of(config).hide)
    async with Episodes(config, read_tokenizer(config)) as player:
        inputs = await player.read_inputs(display.say)
        if taken := sorted({name for kind in inputs.kinds for name in kind.columns} & {*OWN_COLUMNS}):
            display.warn(f"The output has its own {', '.join(taken)}, and leaves out the data's.")
        prompts = inputs.val or inputs.train.prompts
        output = Output(config, prompts)
        with open_journal(config.output, identity_of(config, prompts)) as journal:
            if journal.finished:
                display.say(f"{config.output} is complete already.")
                return
            if done := len(journal):
                display.say(f"Resumed with {done:,} of {len(prompts):,} prompts done.")
            if done < len(prompts):
                async with open_cluster(config, display.say, lambda: asyncio.sleep(0, player)) as cluster:
                    await _Generation(config, prompts, output, journal, display).run(cluster, inputs)
            with journal.finishing() as draft:
                output.write(draft, journal)
    display.say(f"The responses are in {config.output}.")


class _Generation:
    def __init__(
        self,
        config: GenerationConfig,
        prompts: Sequence[Prompt],
        output: Output,
        journal: Journal,
        display: Display,
    ) -> None:
        self._config = config
        self._prompts = prompts
        self._output = output
        self._journal = journal
        self._display = display
        self._watch = RewardWatch(display.warn, agent=config.agent.enabled, worked=journal.worked)
        self._left = len(prompts) - len(journal)
        self._ended = self._tokens = self._failures = 0

    async def run(self, cluster: Cluster, inputs: Inputs) -> None:
        rollout, journal = self._config.rollout, self._journal
        seed = ("validation", self._config.run.seed)  # so these are the samples of a run's validation
        # A group's last episode may outlast the others by far, so more groups are begun than fill a batch.
        places = rollout.max_sequences * len(cluster.samplers) * (len(rollout.urls) or rollout.data_parallel)
        self._at_once = places / rollout.n
        groups = math.ceil(places * min(rollout.n + 1, _MOST_DEPTH) / rollout.n)
        async with contextlib.aclosing(Samplers(self._config, cluster, self._display.warn)) as samplers:
            try:
                await samplers.start(inputs)
                self._began = self._shown = time.perf_counter()
                calls = (
                    samplers.play(number, self._prompts[number], [rollout] * rollout.n, seed, None)
                    for number in range(len(self._prompts))
                    if number not in journal
                )
                await as_they_end(calls, min(groups, self._left), lambda group: self._take(group.outcomes))
            except RankLost as loss:
                loss.saved = len(journal)
                raise
        self._watch.end_round(training=False)

    def _take(self, outcomes: Sequence[Outcome]) -> None:
        self._watch.note(outcomes)
        failures = sum(outcome.score is None for outcome in outcomes)
        self._journal.add(outcomes[0].group, self._output.columns(outcomes), worked=failures < len(outcomes))
        self._ended, self._left = self._ended + 1, self._left - 1
        self._tokens += sum(outcome.response_length for outcome in outcomes)
        self._failures += failures
        now = time.perf_counter()
        if not self._left or now - self._shown > _SECONDS_BETWEEN_LINES:
            self._shown, seconds, total = now, now - self._began, len(self._prompts)
            parts = [f"prompt {total - self._left:,}/{total:,}", f"{self._tokens / seconds:,.0f} tokens/s"]
            if self._left and self._ended >= self._at_once:  # until then most work is in unfinished prompts
                parts.append(f"{datetime.timedelta(seconds=round(seconds * self._left / self._ended))} left")
            if self._failures:
                parts.append(f"{self._failures:,} failed")
            self._display.say("  ".join(parts))
