import asyncio
import functools

import pytest

from treadle.protocol import UserError
from treadle.rollout import RewardFailure, RewardOptions, Rewards
from treadle.rollout.rewards import Siblings

CHAT = [{"role": "user", "content": "Half of one?"}]


def score_group(responses, columns, prompt=CHAT, **options):
    """The responses end last to first. None stands for an episode that failed."""

    async def one(rewards, siblings, index, text):
        for _ in range(5 * (len(responses) - index)):
            await asyncio.sleep(0)
        if text is None:
            return siblings.ended(index, None)
        call = {
            "data_source": "set",
            "solution_str": text,
            "ground_truth": "7",
            "extra_info": {},
            "messages": [*CHAT, {"role": "assistant", "content": text}],
            "columns": columns,
            "prompt": prompt,
            "completion_ids": list(text.encode()),
            "progress": {"global_step": 3},
        }
        siblings.ended(index, call)
        return await rewards.score(**call, together=functools.partial(siblings.together, index))

    async def run():
        async with Rewards(RewardOptions(**options)) as rewards:
            await rewards.check("set", has_answer=True, columns=list(columns))
            siblings = Siblings(len(responses))
            calls = (one(rewards, siblings, *each) for each in enumerate(responses))
            return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(run())


def test_columns_reach_a_reward_by_name_or_as_keywords_and_never_hide_its_arguments():
    columns = {"level": 2, "unit": None, "solution_str": "the row's", "scale": 100, "messages": []}

    def named(solution_str, level, scale, unit=10):
        return len(solution_str) * level * unit * scale

    def anything(**given):
        assert given.keys() == {*columns, "data_source", "ground_truth", "extra_info"} - {"messages"}
        return given["level"] * given["scale"] + len(given["solution_str"])

    def batched(solution_strs, level):
        return level

    (score,) = score_group(["abc"], columns, function=(named, anything, batched), options={"scale": 5})
    assert score == {"score": 315, "named": 300, "anything": 13, "batched": 2}


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda response: 1, "response"),
        (lambda completions, solution: [], "solution"),
        ("regex_format", "pattern"),
    ],
)
def test_an_argument_that_nothing_fills_is_refused(function, name):
    with pytest.raises(UserError, match=f"takes '{name}', and the row has level.*reward.options"):
        score_group([], {"level": 1}, function=function)


def test_trl_s_own_rewards_give_what_they_give_when_called_directly():
    from trl import rewards as trl

    functions = (trl.think_format_reward, trl.get_repetition_penalty_reward(2), trl.accuracy_reward)
    responses = [r"<think>so so</think> \boxed{0.5}", r"\boxed{2}", "no no no"]
    columns = {"solution": r"$\frac{1}{2}$"}
    scores = score_group(responses, columns, function=functions, weights=(1, 2, 4), timeout=300)
    arguments = {
        "completions": [[{"role": "assistant", "content": text}] for text in responses],
        "completion_ids": [list(text.encode()) for text in responses],
    }
    formats, repeats = (function(**arguments) for function in functions[:2])
    expected = [a + 2 * b + 4 * c for a, b, c in zip(formats, repeats, [1, 0, 0], strict=True)]
    assert len(set(expected)) == 3
    assert [score["score"] for score in scores] == pytest.approx(expected)


@pytest.mark.parametrize("waits", [False, True])
def test_a_function_of_trl_s_kind_sees_its_whole_group_in_order(waits):
    def plain(prompts, completions, ground_truth, trainer_state, log_metric, **rest):
        assert (prompts, completions, ground_truth) == (["hi"] * 3, ["a", "b", "c"], ["7"] * 3)
        assert rest.keys() == {"completion_ids", "log_extra", "level"}
        log_metric("step", trainer_state.global_step)
        rest["log_extra"]("id", [ids[0] for ids in rest["completion_ids"]])
        rest["log_extra"]("text", completions)
        return [0, 1, 2]

    async def waiting(completions, ground_truth, **rest):
        return plain(completions=completions, ground_truth=ground_truth, **rest)

    columns = {"prompt": "hi", "level": 1}
    scores = score_group(["a", None, "b", "c"], columns, "hi", function=waiting if waits else plain)
    assert scores.pop(1) is None
    assert scores == [{"score": at, "step": 3, "id": 97 + at} for at in range(3)]


def test_none_leaves_a_function_out_of_the_sum_and_a_response_with_only_none_unscored():
    def first(completions):
        return [1, None, None]

    def second(completions):
        return [10, 10, None]

    both, one, neither = score_group(["a", "b", "c"], {}, function=(first, second))
    assert (both, one) == ({"score": 11, "first": 1, "second": 10}, {"score": 10, "second": 10})
    assert isinstance(neither, RewardFailure)


def test_a_column_named_ground_truth_stands_in_for_an_answer_that_is_absent():
    async def run():
        async with Rewards(RewardOptions(function=lambda ground_truth=0: ground_truth)) as rewards:
            given = {
                "data_source": "set",
                "solution_str": "",
                "extra_info": {},
                "columns": {"ground_truth": 3},
            }
            return [await rewards.score(**given, ground_truth=answer) for answer in (None, 5)]

    assert asyncio.run(run()) == [{"score": 3}, {"score": 5}]
