"""The stream's scheduling, on episodes that take a seeded number of turns of the event loop."""

import asyncio
import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from treadle.engines import ModelOptions
from treadle.rollout import RewardOptions, Transcript
from treadle.trainer import Config, DataOptions, Needs, RolloutOptions, RunOptions
from treadle.trainer.batching import as_group
from treadle.trainer.data import Prompt, PromptOrder
from treadle.trainer.episodes import Episode
from treadle.trainer.stream import Stream

PROMPTS = 23


@dataclass
class Player:
    seed: int | None  # None makes the first group slow, and all others instant
    weights: SimpleNamespace

    async def __call__(self, draw, prompt, samplings, _, needs):
        transcript = Transcript([5, 6], [False, True], [0.0, -1.0], [-1, self.weights.version])
        turns = random.Random(f"{self.seed} {draw}").choice([0, 1, 2, 5, 300])
        for _ in range(1000 * (draw == 0) if self.seed is None else turns):
            await asyncio.sleep(0)
        scores = [{"score": float(sample * (draw % 3 > 0))} for sample in range(len(samplings))]
        return as_group([Episode(draw, prompt, [transcript], "", score, None) for score in scores], needs)


async def run(seed, staleness, filtered, stop_chance):
    """Each step's groups and their ages. The stream is replaced by one from its saved state at random."""
    config = Config(
        model=ModelOptions(path="m"),
        data=DataOptions(train="t", epochs=2),
        reward=RewardOptions(function="f"),
        rollout=RolloutOptions(backend="native", n=2, max_staleness=staleness),
        run=RunOptions(prompts_per_step=3),
    )
    order = PromptOrder([Prompt("", [5], "", None, {}, {})] * PROMPTS, shuffle=False, seed=0)
    needs = Needs(filter_by="score", filter_rounds=10) if filtered else Needs()
    weights, generator, steps = SimpleNamespace(version=0), random.Random(seed), []
    stream = Stream(config, needs, order, Player(seed, weights))
    while len(steps) < stream.last_step(len(steps)):
        if generator.random() < stop_chance:
            begun = asyncio.create_task(stream.next(len(steps) + 1))
            await asyncio.sleep(0)
            if begun.cancel():
                await asyncio.wait([begun])
                await stream.close()
                state, stream = stream.state(), Stream(config, needs, order, Player(seed, weights))
                stream.restore(state)
                continue
            batch, _ = begun.result()
        else:
            batch, _ = await stream.next(len(steps) + 1)
        ages = weights.version - batch.flat("version")[1::4]
        steps.append((batch["groups"][::2].tolist(), ages.tolist()))
        weights.version += 1
    return steps


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("stop_chance", [0, 0.3])
@pytest.mark.parametrize("staleness", [0, 1, 4])
def test_every_prompt_is_trained_once_and_never_past_the_bound(seed, staleness, filtered, stop_chance):
    steps = asyncio.run(run(seed, staleness, filtered, stop_chance))
    trained = [group for groups, _ in steps for group in groups]
    assert sorted(trained) == [draw for draw in range(2 * PROMPTS) if draw % 3 or not filtered]
    assert all(len(groups) == 3 for groups, _ in steps[: len(trained) // 3])
    assert max(age for _, ages in steps for age in ages) <= staleness
    assert staleness or trained == sorted(trained)


@pytest.mark.parametrize("staleness", [1, 4])
def test_quick_groups_overtake_a_slow_one_until_it_reaches_the_bound(staleness):
    steps = asyncio.run(run(None, staleness, filtered=False, stop_chance=0))
    assert steps[0][0] == [1, 2, 3]
    groups, ages = steps[staleness]
    assert (groups[0], ages[0]) == (0, staleness)
