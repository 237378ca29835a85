"""Reads rows of responses, with the rewards that they hold or with new ones."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from treadle.protocol import UserError
from treadle.rollout import RewardFailure, Rewards, Sandbox, Score, answer_of
from treadle.rollout.rewards import Siblings
from treadle.trainer.config.rows import as_sources
from treadle.trainer.data.files import read_rows
from treadle.trainer.data.prompts import answer_in, extra_info_in
from treadle.trainer.data.rows import Row, as_messages, data_source, lookup, missing
from treadle.trainer.evaluation.options import FileConfig
from treadle.trainer.tasks import all_of, as_they_end

_ROWS_AT_ONCE = 64


class Scored(NamedTuple):
    """The responses to one prompt. Each list has an entry for each, but the last two may be empty."""

    place: str
    data_source: str
    scores: list[Score | None]  # None where the reward failed
    answers: list[str | None]  # empty text if the response gives none, and None if the reward does not tell
    failures: list[str | None]
    stop_reasons: list[str]
    lengths: list[int]


def written_rows(file: Path, take: Callable[[Scored], None]) -> None:
    """Those of a file that `write_generations` wrote with a reward."""
    for place, row in read_rows(str(file), "val"):
        take(_as_written(place, row, str(file), len(row["responses"])))


async def scored_rows(config: FileConfig, take: Callable[[Scored], None]) -> None:
    """Gives `take` each row of `data.val`, in any order."""
    if not config.reward.functions:
        for place, row, source in _rows(config):
            take(_as_written(place, row, source, len(_responses(config, place, row))))
        return
    judges: dict[str, Any] = {"judge": config.judge, "classifier": config.classifier}
    async with (
        Sandbox(config.sandbox) as sandbox,
        Rewards(config.reward, sandbox=sandbox, **judges) as rewards,
    ):
        for place, row, source in _rows(config):  # a fault in the last row should waste no scoring
            call = _calls(config, place, row, source)[0]
            try:
                has_answer = call["ground_truth"] is not None
                await rewards.check(call["data_source"], has_answer=has_answer, columns=list(call["columns"]))
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
        await as_they_end((_score(config, rewards, *each) for each in _rows(config)), _ROWS_AT_ONCE, take)


def _rows(config: FileConfig) -> Iterator[tuple[str, Row, Any]]:
    sources = as_sources("data.val", config.data.val)
    for source in sources if isinstance(sources, tuple) else (sources,):
        place = None
        for place, row in read_rows(source, "val"):
            yield place, row, source
        if place is None:
            raise UserError(f"data.val: {source} has no rows.")


def _responses(config: FileConfig, place: str, row: Row) -> list[str]:
    key = config.data.responses_key
    if (value := row[key] if row.get(key) == "" else lookup(row, key)) is None:
        raise UserError(f"{missing(place, row, key, 'data.responses_key')} To sample them, set model.path.")
    responses = [value] if isinstance(value, str) else value
    if not (isinstance(responses, list) and responses and all(isinstance(each, str) for each in responses)):
        raise UserError(f"{place}: {key!r} must be text, or a list of texts, not {value!r:.80}.")
    config.eval.check_samples(len(responses), place)
    return responses


def _calls(config: FileConfig, place: str, row: Row, source: Any) -> list[dict[str, Any]]:
    """The reward's arguments for each response."""
    data, responses = config.data, _responses(config, place, row)
    prompt = lookup(row, data.prompt_key)
    messages = [] if prompt is None else as_messages(place, data.prompt_key, prompt, shows=True)
    columns = {name: value for name, value in row.items() if name not in ("images", data.responses_key)}
    shared = {
        "data_source": data_source(row, source),
        "ground_truth": answer_in(place, row, data.answer_key),
        "extra_info": extra_info_in(place, columns, data.prompt_key, data.answer_key),
        "columns": columns,
        "prompt": messages if isinstance(prompt, list) else prompt or "",
    }
    return [
        shared | {"solution_str": text, "messages": [*messages, {"role": "assistant", "content": text}]}
        for text in responses
    ]


async def _score(config: FileConfig, rewards: Rewards, place: str, row: Row, source: Any) -> Scored:
    calls = _calls(config, place, row, source)
    siblings = Siblings(len(calls))

    async def one(index: int) -> tuple[Score | None, str | None]:
        call: dict[str, Any] = calls[index] | {"completion_ids": (), "progress": {}}
        siblings.ended(index, call)
        try:
            return await rewards.score(**call, together=functools.partial(siblings.together, index)), None
        except RewardFailure as failure:
            return None, str(failure)

    scores, failures = map(list, zip(*await all_of(map(one, range(len(calls)))), strict=True))
    answers = [answer_of(score or {}) for score in scores]
    return Scored(place, data_source(row, source), scores, answers, failures, *_ends(place, row, len(calls)))


def _as_written(place: str, row: Row, source: Any, count: int) -> Scored:
    if not (rewards := _entries(place, row, "rewards", count, (int, float))):
        raise UserError(f"{place}: the row has no 'rewards'. Set reward.function to score its responses.")
    figures, answers, failures = (
        _entries(place, row, name, count, kinds) or [None] * count
        for name, kinds in (("reward_figures", (dict, list)), ("preds", (str,)), ("failures", (str,)))
    )
    try:
        scores = [
            {name: float(value) for name, value in dict(more or {}, score=score).items() if value is not None}
            if score is not None and math.isfinite(score)
            else None
            for score, more in zip(rewards, figures, strict=True)
        ]
    except (TypeError, ValueError):
        raise UserError(f"{place}: each entry of 'reward_figures' must be an object of numbers.") from None
    return Scored(place, data_source(row, source), scores, answers, failures, *_ends(place, row, count))


def _ends(place: str, row: Row, count: int) -> tuple[list[str], list[int]]:
    reasons = _entries(place, row, "stop_reasons", count, (str,))
    return reasons, [n for n in _entries(place, row, "response_lengths", count, (int,)) if n is not None]


def _entries(place: str, row: Row, name: str, count: int, kinds: tuple[type, ...]) -> list[Any]:
    """A column with an entry or a null for each response, or nothing if the row lacks it."""
    if (values := lookup(row, name)) is None:
        return []
    if not isinstance(values, list) or len(values) != count:
        raise UserError(f"{place}: {name!r} must be a list with an entry for each of the {count} responses.")
    if odd := [value for value in values if value is not None and not isinstance(value, kinds)]:
        raise UserError(f"{place}: {name!r} cannot hold {odd[0]!r:.60}.")
    return values
