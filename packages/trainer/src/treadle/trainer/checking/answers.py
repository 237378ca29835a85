"""Gives the reward the data's own answers, which it should like better than wrong ones."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from treadle.protocol import UserError
from treadle.rollout import RewardFailure
from treadle.trainer.config import Config
from treadle.trainer.data import Prompt
from treadle.trainer.episodes import Episodes
from treadle.trainer.progress import Display
from treadle.trainer.tasks import all_of

# Rewards look for the answer in different places, so each of these is tried on a few rows.
_FORMS = ("ANSWER", "#### ANSWER", r"\boxed{ANSWER}", "<answer>ANSWER</answer>", "The answer is ANSWER")
_NO_ANSWER = "I do not know."
_FEW, _AT_ONCE = 4, 64
_SECONDS = 30  # for all data sources together, after which each gets only its first rows
_MOST_SOURCES = 20


class _Tried(NamedTuple):
    prompt: Prompt
    score: float | None
    failure: str = ""


async def try_reward(config: Config, player: Episodes, prompts: Sequence[Prompt], display: Display) -> None:
    """Says how the answers of each data source fare. Raises `UserError` if no call works."""
    if config.reward.uses("classifier") and not config.classifier.url:
        display.say("\nThe reward is not tried, since its classifier has weights to load.")
        return
    sources = defaultdict(list)
    for prompt in prompts:
        sources[prompt.data_source].append(prompt)
    tried: list[_Tried] = []
    for source, rows in list(sources.items())[:_MOST_SOURCES]:
        answered = [row for row in rows if _answer(row) is not None]
        if config.reward.uses("judge"):  # each call may cost money
            answered = answered[:_FEW]
        if answered and not config.reward.uses("code_tests"):
            deadline = time.monotonic() + _SECONDS / min(len(sources), _MOST_SOURCES)
            tried += await _try_answers(source, player, answered, deadline, display)
        else:
            tried += (plain := await _score(player, rows[:_FEW], _NO_ANSWER))
            display.say(f"\n{source} has no responses to refer to. {_NO_ANSWER!r} scores {_mean(plain)}.")
    if failed := [each for each in tried if each.score is None]:
        first = f"The first:\n{failed[0].prompt.place}: {failed[0].failure}"
        if len(failed) == len(tried):
            raise UserError(f"reward.function: all {len(failed):,} calls failed. {first}")
        display.warn(f"The reward fails on {len(failed):,} of {len(tried):,} rows. {first}")


async def _try_answers(
    source: str, player: Episodes, rows: list[Prompt], deadline: float, display: Display
) -> list[_Tried]:
    trials = {form: _scores(await _score(player, rows[:_FEW], form)) for form in _FORMS}
    form = max(_FORMS, key=lambda form: (len(trials[form]), sum(trials[form])))
    tried: list[_Tried] = []
    while len(tried) < len(rows) and (not tried or time.monotonic() < deadline):
        tried += await _score(player, rows[len(tried) : len(tried) + _AT_ONCE], form)
    if not (scores := _scores(tried)):
        return tried
    wrong = _scores(without := await _score(player, rows[:_AT_ONCE], _NO_ANSWER))
    display.say(
        f"\n{source}: the reward gives {len(tried):,} reference answers, written as `{form}`, a mean of "
        f"{_mean(tried)}, from {min(scores):g} to {max(scores):g}. {_NO_ANSWER!r} scores {_mean(without)}."
    )
    floor = max(wrong, default=min(scores) - 1)
    if poor := [each.prompt for each in tried if each.score is not None and each.score <= floor]:
        answer = poor[0].ground_truth
        hint = f" The reward gets it as {type(answer).__name__}, not as text." * isinstance(
            answer, int | float
        )
        display.warn(
            f"{len(poor):,} of them score no better than that. The first is {poor[0].place}, whose answer is "
            f"{_answer(poor[0])!r:.80}.{hint}"
        )
    return tried


async def _score(player: Episodes, prompts: Sequence[Prompt], form: str) -> list[_Tried]:
    async def one(prompt: Prompt) -> _Tried:
        try:
            score = await player.score_text(prompt, form.replace("ANSWER", _answer(prompt) or ""))
        except RewardFailure as failure:
            return _Tried(prompt, None, str(failure))
        return _Tried(prompt, score["score"])

    return await all_of(map(one, prompts))


def _answer(prompt: Prompt) -> str | None:
    """TRL's data has it in `solution`. Of several, the first stands for all."""
    answer = prompt.row.get("solution") if prompt.ground_truth is None else prompt.ground_truth
    answer = answer[0] if isinstance(answer, list) and answer else answer
    return str(answer) if isinstance(answer, str | int | float) else None


def _scores(tried: Sequence[_Tried]) -> list[float]:
    return [each.score for each in tried if each.score is not None]


def _mean(tried: Sequence[_Tried]) -> str:
    return f"{statistics.fmean(scores):.3f}" if (scores := _scores(tried)) else "nothing"
