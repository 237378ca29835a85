import asyncio
import dataclasses
import json
import math
import os
import time
from pathlib import Path

import pytest
import tiny_models
import transformers
from aiohttp import web
from scripted import QUESTION, serving

from treadle.protocol import UserError
from treadle.rollout import (
    ClassifierOptions,
    JudgeOptions,
    RewardFailure,
    RewardOptions,
    Rewards,
    RewardWorker,
    rewards,
)


async def scores(options, responses, sources=None, **parts):
    async with Rewards(RewardOptions(**options), **parts) as scorer:
        calls = [
            scorer.score(
                data_source=source,
                solution_str=text,
                ground_truth="7",
                extra_info={},
                messages=[*QUESTION, {"role": "assistant", "content": text}],
            )
            for text, source in zip(responses, sources or [""] * len(responses), strict=True)
        ]
        return await asyncio.gather(*calls, return_exceptions=True)


def score_all(responses, sources=None, **options):
    return asyncio.run(scores(options, responses, sources))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("1,234,567.", "1234567"),
        ("-$1,200", "-1200"),
        ("$-3.50.", "-3.5"),
        (r"\$1{,}000", "1,000"),
        ("18.", 18),
    ],
)
def test_gsm8k_reads_separators_signs_dollars_and_full_stops(text, number):
    assert rewards.gsm8k(f"2 + 2\n#### {text}", number) == 1
    assert rewards.gsm8k(f"#### {text}", f"#### {-float(str(number).replace(',', ''))}") == 0


@pytest.mark.skipif(not os.environ.get("GSM8K_TEST"), reason="GSM8K_TEST does not name GSM8K's test.jsonl")
def test_gsm8k_accepts_every_reference_answer_and_none_that_is_altered():
    lines = Path(os.environ["GSM8K_TEST"]).read_bytes().splitlines()
    assert len(lines) == 1319
    for answer in (json.loads(line)["answer"] for line in lines):
        working, result = answer.split("####")
        number = int(result.replace(",", ""))
        right = [answer, *(f"{working}#### {text}" for text in (number, f"{number:,}.", f"${number:,}"))]
        wrong = [f"{working}#### {number + 1}", f"{working}#### {-number}"]
        wrong.append(answer.translate(str.maketrans("0123456789", "1234567890")))
        for truth in (answer, result.strip(), number):
            assert [rewards.gsm8k(response, truth) for response in right + wrong] == [1] * 4 + [0] * 3


def test_math_verify_compares_values():
    assert rewards.math_verify(r"<think>\boxed{3}</think> So \boxed{\frac{2}{4}}.", "0.5") == 1
    assert rewards.math_verify(r"$\boxed{2\sqrt{2}}$", [r"\pi", r"\sqrt{8}"]) == 1
    assert rewards.math_verify(r"\boxed{2}", r"2\pi") == rewards.math_verify("no idea", 2) == 0


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("B", "B"),
        (" (C) Paris", "C"),
        ("A cat sat. The answer is **D**.", "D"),
        ("Answer: A\nNo, the final answer: B because", "B"),
        ("The answer is A because", "A"),
        ("The correct answer is option (C).", "C"),
        ("So the answer would be Choice B", "B"),
        (r"\boxed{\text{C}}", "C"),
        ("The answer is A matter of taste", None),
        ("A or B or C", None),
    ],
)
def test_multiple_choice(response, letter):
    assert [each for each in "ABCD" if rewards.multiple_choice(response, each)] == [*(letter or "")]
    assert {rewards.multiple_choice(response, index) for index in (1, 1.0, "1")} == {letter == "B"}


def test_reasoning_gym_scores_as_its_task_does():
    import reasoning_gym

    task = reasoning_gym.create_dataset("countdown", size=1, seed=0)
    info = {"metadata": json.dumps(task[0]["metadata"])}
    for answer, full in ((task[0]["answer"], True), ("1 + 1", False)):
        score = rewards.reasoning_gym(f"So <answer> {answer} </answer>", info, task[0]["answer"])
        assert score == task.score_answer(answer, task[0])
        assert (score == 1) == full


def test_a_weighted_sum_logs_each_part_and_fails_with_any():
    def length(solution_str, messages, unit):
        return {"score": unit / len(solution_str), "turns": len(messages)}

    options = {"function": ("last_number", "regex_format", length), "weights": (1, 0.5, -1)}
    good, bad = score_all(["so\n7", ""], **options, options={"pattern": r"so.\d", "unit": 1})
    assert good == {"score": 1.25, "last_number": 1, "regex_format": 1, "length": 0.25, "length/turns": 2}
    assert isinstance(bad, RewardFailure)


def test_a_function_may_be_an_object_that_has_no_hash():
    @dataclasses.dataclass
    class Length:
        unit: int

        def __call__(self, solution_str):
            return self.unit * len(solution_str)

    assert score_all(["abc"], function=Length(2)) == [{"score": 6}]


def test_a_url_without_a_scheme_is_refused_at_the_start():
    with pytest.raises(UserError, match=r"localhost:1/v1.* must start with http://"):
        asyncio.run(scores({"function": "judge"}, [], judge=JudgeOptions(url="localhost:1/v1", model="m")))


def test_auto_routes_by_data_source():
    sources = ["openai/gsm8k", "mine/a", "aime2024", "other"]
    *known, unknown = score_all(
        ["7"] * 4, sources, function="auto", routes={"mine/*": "last_number", "aime*": lambda: 5}
    )
    assert known == [{"score": 0}, {"score": 1}, {"score": 5}]
    assert isinstance(unknown, UserError)
    assert "'other'" in str(unknown)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": "gsm8k", "options": {"patern": ""}}, "reward.options.patern"),
        ({"function": "gsm8k", "weights": (1, 2)}, "2 weights for 1"),
        ({"function": "gsm8k", "routes": {"a": "gsm8k"}}, "no effect"),
        ({"function": "judge"}, "judge.url"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        score_all([], **options)


def test_a_batched_function_gets_lists_and_fails_row_by_row():
    def batched(solution_strs, ground_truths):
        return [{"score": float(text), "size": len(ground_truths)} for text in solution_strs]

    results = score_all(["0", "nan", "2", "3", "4"], function=batched, batch_size=3, workers=1)
    assert isinstance(results.pop(1), RewardFailure)
    assert [(result["score"], result["size"]) for result in results] == [(0, 3), (2, 3), (3, 2), (4, 2)]
    (short,) = score_all([""], function=lambda solution_strs: [])
    assert "0 scores for 1" in str(short)


def test_calls_of_an_async_function_share_a_worker_and_one_that_hangs_spoils_no_other():
    arrived = []

    async def meets():
        arrived.append(1)
        while len(arrived) < 8:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return 1

    async def moody(solution_str):
        time.sleep(60 * (solution_str == "block"))  # noqa: ASYNC251
        await asyncio.sleep(60 * (solution_str == "wait"))
        return 1

    assert score_all([""] * 8, function=meets, workers=1) == [{"score": 1}] * 8
    for hang in ("block", "wait"):
        hung, *others = score_all([hang, "", ""], function=moody, workers=1, timeout=1)
        assert "no answer in 1 s" in str(hung)
        assert others == [{"score": 1}] * 2


def test_a_worker_class_is_set_up_once_in_each_process():
    class Counting(RewardWorker):
        def setup(self):
            self.calls = self.options["start"]

        def score(self, solution_str):
            self.calls += 1
            return {"score": self.calls, "rank": self.rank, "pid": os.getpid()}

    results = score_all([""] * 3, function=Counting, workers=1, options={"start": 10})
    assert [(result["score"], result["rank"]) for result in results] == [(11, 0), (12, 0), (13, 0)]
    assert results[0]["pid"] != os.getpid()


def test_the_judge_waits_as_long_as_it_is_told_and_its_retries_are_bounded(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "k")
    asked = []

    async def handle(request):
        body = await request.json()
        assert (request.headers["Authorization"], body["model"], body["seed"]) == ("Bearer k", "m", 1)
        question = body["messages"][0]["content"]
        asked.append((time.monotonic(), question))
        if len(asked) == 1:
            return web.Response(status=429, headers={"Retry-After": "0.6"})
        if question[:3].isdigit():
            return web.Response(status=int(question[:3]), headers={"Retry-After": "0"})
        return web.json_response({"choices": [{"message": {"content": question}}]})

    async def run():
        async with serving("/v1/chat/completions", handle) as url:
            options = {"key_variable": "JUDGE_KEY", "request": {"seed": 1}, "retries": 2, "concurrency": 1}
            judge = JudgeOptions(url=f"{url}/v1", model="m", prompt="{response}|{prompt}|{answer}", **options)
            responses = ["{answer} Score: 1, no, **score:** 7.5", "Score: 11", "fine", "503", "401"]
            return await scores({"function": "judge"}, responses, judge=judge)

    good, *failed = asyncio.run(run())
    assert good == {"score": 0.75}
    assert asked[0][1] == "{answer} Score: 1, no, **score:** 7.5|user: What is 1 + 2?|7"
    assert asked[1][0] - asked[0][0] >= 0.6
    for failure, text in zip(
        failed, ["no score", "no score", "try 3 with status 503", "try 1 with"], strict=True
    ):
        assert isinstance(failure, RewardFailure)
        assert text in str(failure)


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_served_classifier_gets_the_ids_of_its_own_tokenizer(backend, tmp_path):
    labels = {"id2label": {0: "bad", 1: "good"}, "max_position_embeddings": 12}
    transformers.AutoConfig.for_model("llama", **labels).save_pretrained(tmp_path)
    tiny_models.tokenizer().save_pretrained(tmp_path)

    async def handle(request):
        ids = tiny_models.tokenizer().encode(" + 2?<end>a:yes<end>")[-12:]
        if backend == "vllm":
            assert await request.json() == {"input": ids, "use_activation": False}
            return web.json_response({"data": [{"probs": [0, math.log(3)]}]})
        assert await request.json() == {"input_ids": ids}
        return web.json_response({"embedding": [0, math.log(3)]})

    async def run(label):
        async with serving("/classify", handle) as url:
            options = ClassifierOptions(path=str(tmp_path), label=label, backend=backend, url=url)
            return await scores({"function": "classifier"}, ["yes"], classifier=options)

    assert asyncio.run(run("good")) == [pytest.approx({"score": 0.75, "logit": math.log(3)})]
    with pytest.raises(UserError, match="one of bad, good"):
        asyncio.run(run(None))
