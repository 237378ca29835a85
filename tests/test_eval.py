import asyncio
import itertools
import json
import math
import random
import statistics
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tiny_models
import yaml

from treadle.rollout import RewardOptions, Rewards, answer_of
from treadle.trainer import load_config
from treadle.trainer.cluster import Worker
from treadle.trainer.evaluation.estimators import Mean, majority, pass_at

ROOT = Path(__file__).absolute().parent.parent


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def values(result):
    return {name: figure["value"] for name, figure in result["figures"].items()}


def mean_of(numbers):
    mean = Mean()
    for number in numbers:
        mean.add(number)
    return mean


@pytest.fixture
def evaluate(app, task):
    def evaluate(*arguments, to="runs/default/eval.json"):
        app("eval").main(arguments)
        return json.loads(Path(to).read_text())["sources"]

    return evaluate


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample_and_is_unbiased():
    for samples in range(1, 8):
        for k in range(1, samples + 1):
            for right in range(samples + 1):
                subsets = itertools.combinations([1] * right + [0] * (samples - right), k)
                assert pass_at(k, samples, right) == pytest.approx(statistics.fmean(map(any, subsets)))
            draws = itertools.product([0, 1], repeat=samples)
            expected = sum(
                pass_at(k, samples, sum(d)) * math.prod(0.3 if x else 0.7 for x in d) for d in draws
            )
            assert expected == pytest.approx(1 - 0.7**k)
    assert pass_at(5000, 10_000, 1) == pytest.approx(0.5)


def test_majority_is_the_mean_over_all_orders_of_taking_the_first_of_the_most_common():
    for answers in itertools.combinations_with_replacement(["a", "b", "c", ""], 5):
        orders = [Counter(filter(None, order)).most_common(1) for order in itertools.permutations(answers)]
        expected = statistics.fmean(bool(top) and top[0][0] == "a" for top in orders)
        assert majority(answers, [answer == "a" for answer in answers]) == pytest.approx(expected)


def test_the_interval_of_zeros_and_ones_is_agresti_and_coull_s():
    z = 1.959964
    centre = (7 + z * z / 2) / (30 + z * z)
    half = z * math.sqrt(centre * (1 - centre) / (30 + z * z))
    assert mean_of([1] * 7 + [0] * 23).interval(0.95) == pytest.approx((centre - half, centre + half))


@pytest.mark.parametrize("prompts", [10, 30, 200])
@pytest.mark.parametrize(
    ("samples", "a", "b"), [(1, 1, 1), (1, 1, 30), (8, 0.3, 0.5), (8, 0.05, 2), (8, 3, 3)]
)
def test_intervals_cover_the_truth_when_prompts_differ_in_difficulty(prompts, samples, a, b):
    """A prompt's chance is from Beta(a, b), whose moments give the true mean@k and pass@k."""
    draw, k, trials = random.Random(0), min(samples, 4), 400
    truths = (a / (a + b), 1 - math.prod((b + i) / (a + b + i) for i in range(k)))
    covered = Counter()
    for _ in range(trials):
        chances = [draw.betavariate(a, b) for _ in range(prompts)]
        rights = [sum(draw.random() < chance for _ in range(samples)) for chance in chances]
        means = (mean_of(r / samples for r in rights), mean_of(pass_at(k, samples, r) for r in rights))
        for index, (mean, truth) in enumerate(zip(means, truths, strict=True)):
            low, high = mean.interval(0.95)
            assert low <= mean.value <= high
            covered[index] += low <= truth <= high
    assert min(covered.values()) >= 0.92 * trials  # 0.95, less three standard errors of this simulation
    if prompts == 200 and a == 0.3:
        assert max(covered.values()) <= 0.98 * trials


def test_the_interval_of_an_unbounded_reward_covers_the_truth():
    draw = random.Random(0)
    intervals = [mean_of(draw.gauss(1e6, 3) for _ in range(50)).interval(0.9) for _ in range(1000)]
    assert 0.88 < statistics.fmean(low < 1e6 < high for low, high in intervals) < 0.97


@pytest.mark.parametrize(
    ("function", "truth", "answers"),
    [
        ("gsm8k", "#### 1000", {"so #### 1,000": "1000", "#### $1000.00": "1000", "#### 20": "20", "20": ""}),
        ("last_number", 5, {"3 or 5.0": "5", "none": ""}),
        ("math_verify", "1/2", {r"\boxed{0.5}": "1/2", r"\boxed{\frac{2}{4}}": "1/2", "$3$": "3", "eh": ""}),
        ("multiple_choice", "B", {"The answer is (B).": "B", "C) since": "C", "maybe": ""}),
        ("exact_match", ["x", "y"], {" y\n": "y", "z z": "z z"}),
        ("exact_match", 2, {"2.0": "2", "it is 2": ""}),
        (("gsm8k", lambda: 1), "7", {"#### 7": "7"}),
        (lambda solution_str: {"score": 1, "pred": json.loads(solution_str)}, 0, {'"a"': "a", "null": ""}),
        (lambda solution_str: {"score": 1, "pred": json.loads(solution_str)}, 0, {"2": "2.0", "[1]": "[1]"}),
        (lambda: 1, 0, {"text": None}),
    ],
)
def test_rewards_tell_the_answer_in_one_spelling(function, truth, answers):
    async def found():
        async with Rewards(RewardOptions(function=function, workers=1)) as rewards:
            given = {"data_source": "a", "ground_truth": truth, "extra_info": {}}
            return {text: await rewards.score(solution_str=text, **given) for text in answers}

    scores = asyncio.run(found())
    assert {text: answer_of(score) for text, score in scores.items()} == answers
    assert all(type(value) in (int, float) for score in scores.values() for value in score.values())


def test_a_file_in_verl_s_schema_is_measured_for_each_source_with_no_model(evaluate, capsys):
    cases = [
        ("openai/gsm8k", "1", ["#### 1", "#### 1", "#### 2", "no answer"]),
        ("openai/gsm8k", "1", ["#### 1", "#### 2", "#### 2", "#### 3"]),
        ("openai/gsm8k", "1", ["#### 1", "#### 2", "none", "none"]),
        ("[bold]quiz", "A", ["A", "B", "B", "B"]),
    ]
    rows = [
        {
            "data_source": source,
            "prompt": [{"role": "user", "content": "?"}],
            "reward_model": {"ground_truth": truth},
            "responses": responses,
        }
        for source, truth, responses in cases
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "verl.parquet")
    keys = ["reward.function=auto", "reward.routes.*quiz=multiple_choice", "eval.k=[1,2,4]"]
    found = evaluate("data.val=verl.parquet", *keys)
    assert values(found["openai/gsm8k"]) == pytest.approx(
        {"mean@4": 1 / 3, "pass@1": 1 / 3, "pass@2": (5 / 6 + 1 / 2 + 1 / 2) / 3, "pass@4": 1, "maj@4": 0.5}
    )
    assert values(found["[bold]quiz"])["maj@4"] == 0
    figure = found["openai/gsm8k"]["figures"]["mean@4"]
    assert (figure["low"], figure["high"]) == pytest.approx(mean_of([0.5, 0.25, 0.25]).interval(0.95))
    shown = " ".join(capsys.readouterr().out.split())
    assert "[bold]quiz 1 0 mean@4 0.250" in shown
    assert f"openai/gsm8k 3 0 mean@4 0.333 {figure['low']:.3f} to {figure['high']:.3f}" in shown


def test_failed_rewards_are_counted_and_whole_texts_never_vote(evaluate, capsys):
    Path("own.py").write_text("def score(solution_str):\n    return {'score': -1, 'acc': int(solution_str)}")
    write(
        "a.jsonl", [{"responses": ["1", "1", "bad"]}, {"responses": ["0", "1", "0"]}, {"responses": [""] * 3}]
    )
    keys = ["data.val=a.jsonl", "reward.function=own.py:score", "eval.figure=acc"]
    found = evaluate(*keys)["a"]
    assert [found[name] for name in ("prompts", "scored_prompts", "responses", "failures")] == [3, 2, 9, 4]
    assert values(found) == pytest.approx({"mean@3": 2 / 3, "pass@1": 2 / 3, "pass@3": 1})
    shown = capsys.readouterr().out
    assert "failed for 4 of 9 responses" in shown
    assert "ValueError" in shown
    assert "no majority vote" in shown
    found = evaluate(*keys, "eval.failed_score=0")["a"]
    assert (found["failures"], values(found)["mean@3"]) == (4, pytest.approx(1 / 3))


def test_a_model_and_the_file_of_its_responses_give_the_same_figures(evaluate):
    Path("own.py").write_text(
        "def score(solution_str, ground_truth):\n"
        "    rest = len(solution_str) % 3\n"
        "    return {'score': rest == int(ground_truth) % 3, 'pred': 'abc'[rest]}"
    )
    reward, file = "reward.function=own.py:score", "data.val=all.parquet"
    model = [f"model.path={tiny_models.folder()}", "rollout.backend=native", "rollout.max_tokens=8"]
    sampled = evaluate(
        *model, reward, "rollout.n=5", "data.val=[val.jsonl,train.jsonl]", "generate.to=all.parquet"
    )
    assert list(values(sampled["val"])) == ["mean@5", "pass@1", "pass@4", "pass@5", "maj@5"]
    assert 0 < values(sampled["train"])["mean@5"] < values(sampled["train"])["pass@5"]
    assert (sampled["train"]["prompts"], sampled["val"]["responses"]) == (10, 25)
    assert 0 < sampled["val"]["mean_length"] <= 8
    assert evaluate(file) == sampled
    for name, result in evaluate(file, reward).items():
        assert values(result) == pytest.approx(values(sampled[name]))


def test_a_training_config_gives_the_figure_of_the_run_s_own_validation(evaluate, ppo):
    config = {
        "model": {"path": tiny_models.folder(spread=0.02), "dtype": "float32", "lora_rank": 2},
        "data": {"train": "train.jsonl", "val": "val.jsonl"},
        "reward": {"function": "score.py:vowels"},
        "rollout": {"backend": "native", "n": 4, "max_tokens": 8, "top_k": 50},
        "validation": {"n": 3, "temperature": 0.7},
        "actor.lr": 0.1,
        "run": {"dir": "run", "steps": 1, "seed": 5},
    }
    Path("train.yaml").write_text(yaml.safe_dump(config))
    ppo.main(["--config=train.yaml"])
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    before, after = (json.loads(line)["val-core/val/reward/mean@3"] for line in lines)
    assert before != after
    found = evaluate("--config=train.yaml", "model.lora_adapter=run/model", to="run/eval.json")
    assert list(found) == ["val"]
    assert values(found["val"])["mean@3"] == pytest.approx(after)


def test_a_training_config_without_held_out_prompts_takes_them_from_the_command_line(app, tmp_path):
    config = {"model.path": "a/b", "data.train": "a/rows", "reward.function": "gsm8k", "actor.lr": 0.1}
    (file := tmp_path / "train.yaml").write_text(yaml.safe_dump(config | {"rollout.backend": "native"}))
    assert load_config(app("eval").Config, file).data.train == "a/rows"
    data = load_config(app("eval").Config, file, ["data.val=b/rows"]).data
    assert (data.val, data.train) == ("b/rows", ())


def test_the_r1_config_samples_as_the_model_card_says(app):
    config = load_config(app("eval").Config, ROOT / "configs/eval/r1_math.yaml")
    rollout = config.rollout
    assert (rollout.temperature, rollout.top_p, rollout.n, rollout.max_tokens) == (0.6, 0.95, 64, 32768)
    assert config.reward.function == "math_verify"
    assert config.data.prompt_template.format(problem="1+1?").endswith(r"\boxed{}.")


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        ({}, "eval.to=val.jsonl", "this command did not write it"),
        ({}, "eval.to=val.jsonl/a.json", "eval.to: cannot write"),
        ({}, "eval.k=[3]", "pass@3 needs as many responses, and"),
        ({}, "eval.k=[0]", "each must be 1 or more"),
        ({}, "eval.figure=acc", "has no 'acc', only score"),
        ({}, "data.val=val.jsonl", "To sample them, set model.path"),
        ({}, "data.answer_key=a", "no effect without reward.function"),
        ({}, "run.seed=1", "run.seed: unknown key"),
        ({"responses": [1, 2]}, "", "row 2: 'responses' must be text"),
        ({"rewards": None}, "", "row 2: the row has no 'rewards'"),
        ({"rewards": [1]}, "", "an entry for each of the 2 responses"),
        ({"rewards": ["a", 1]}, "", "'rewards' cannot hold 'a'"),
        ({"reward_figures": [[1], {}]}, "", "an object of numbers"),
        ({"answer": None}, "reward.function=gsm8k", "row 2: the reward for 'a' needs an answer"),
        ({}, "reward.function=gsm8k", "it failed for every response"),
        ({}, "MODEL", "reward.function: this key is required"),
        ({}, "MODEL reward.function=gsm8k eval.k=[2]", "and rollout.n has 1"),
        ({}, "MODEL reward.function=gsm8k eval.to=val.jsonl", "this command did not write it"),
    ],
)
def test_a_fault_is_named_and_nothing_is_overwritten(evaluate, monkeypatch, capsys, row, overrides, message):
    monkeypatch.delattr(Worker, "open_sampler")
    good, before = {"responses": ["a", "b"], "rewards": [0, 1], "answer": "x"}, Path("val.jsonl").read_text()
    write("a.jsonl", [good, good | row])
    overrides = overrides.replace("MODEL", f"model.path={tiny_models.folder()} rollout.backend=native")
    with pytest.raises(SystemExit, match="2"):
        evaluate("data.val=a.jsonl", *overrides.split())
    assert message in capsys.readouterr().err
    assert Path("val.jsonl").read_text() == before
