"""Runs an app up to the point at which it would load weights, and reports on what it has read."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Self

import transformers

from treadle.engines import EngineOptions
from treadle.protocol import DataProto
from treadle.trainer.checking.answers import try_reward
from treadle.trainer.checking.memory import Role, describe_memory
from treadle.trainer.checking.showing import describe_first, describe_lengths, sample_of
from treadle.trainer.config import Config, RunConfig, secrets_of
from treadle.trainer.data import Inputs, read_tokenizer
from treadle.trainer.episodes import Episodes
from treadle.trainer.evaluation import FileConfig, scored_rows
from treadle.trainer.feed import Feed
from treadle.trainer.generation import GenerationConfig
from treadle.trainer.progress import Display
from treadle.trainer.run import STAND_IN


async def rehearse(name: str, config: Any, train: Callable[[Any], Awaitable[None]] | None) -> None:
    """Raises `UserError` where `treadle NAME` would before it loads weights. It writes nothing.

    Args:
        train: the app's loop, if it trains.
    """
    transformers.logging.disable_progress_bar()
    display = Display(secrets_of(config).hide)
    display.say(f"Checking for `treadle {name}`.")
    if isinstance(config, FileConfig):
        await _check_responses(config)
    else:
        run = _Rehearsal(config, display)
        if isinstance(config, GenerationConfig):
            await run.without_engines(config)
        else:
            assert train
            token = STAND_IN.set(run.open)
            try:
                await train(config)
            finally:
                STAND_IN.reset(token)
        display.say(f"\n{describe_memory(config, run.roles, run.longest)}")
    display.say("\nThe config and the data pass their checks.")


class _Rehearsal:
    """Stands in for `Run`. It notes the engines that an app asks for, and gives it no batch."""

    def __init__(self, config: RunConfig, display: Display) -> None:
        self._config, self._display = config, display
        self.roles: list[Role] = []
        self.longest = 0  # tokens in a row

    async def open(self, feed: Feed) -> Self:
        await self._describe(feed.inputs, feed.player)
        return self

    async def without_engines(self, config: Config) -> None:
        async with Episodes(config, read_tokenizer(config)) as player:
            await self._describe(await player.read_inputs(self._display.say), player)

    async def engine(self, role: str, options: EngineOptions, **own: Any) -> Role:
        model = own.get("model", self._config.model)
        self.roles.append(Role(role, options, model, classifies=own.get("head") == "score"))
        return self.roles[-1]

    def keep(self, *_: object) -> None:
        """There is no checkpoint."""

    async def batches(self, *_: object) -> AsyncIterator[DataProto]:
        none: list[DataProto] = []
        for batch in none:
            yield batch

    async def _describe(self, inputs: Inputs, player: Episodes | None) -> None:
        self.inputs, config, say = inputs, self._config, self._display.say
        splits = {name: rows for name, rows in (("train", inputs.train.prompts), ("val", inputs.val)) if rows}
        samples = {name: sample_of(rows) for name, rows in splits.items()}
        say(f"\n{describe_first(next(iter(samples.values()))[0], inputs.tokenizer)}")
        lengths, longest = describe_lengths(samples, {name: len(rows) for name, rows in splits.items()})
        say(f"\n{lengths}")
        self.longest = inputs.longest if player else longest
        if player and isinstance(config, Config) and config.reward.functions:
            prompts = [prompt for sample in samples.values() for prompt in sample]
            await try_reward(config, player, prompts, self._display)


async def _check_responses(config: FileConfig) -> None:
    """With a reward, all rows are checked before the first is scored, which is then enough."""

    def take(_: object) -> None:
        if config.reward.functions:
            raise StopAsyncIteration

    with contextlib.suppress(StopAsyncIteration):
        await scored_rows(config, take)
