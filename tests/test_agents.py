"""Agents and reward models in training. The episodes themselves are tested in packages/rollout."""

import json
import statistics
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers

from treadle.protocol import Completion, UserError
from treadle.rollout import Transcript
from treadle.trainer import AlgorithmOptions, CorrectionOptions, Needs, Objective, load_config
from treadle.trainer.batching import as_group, join_groups
from treadle.trainer.data import Prompt
from treadle.trainer.episodes import Episode

EXAMPLES = Path(__file__).parent.parent / "examples"

OWN = '''
class Vowels:
    def reset(self):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return "more", sum(map(reply.count, "aeiou")) / 8, self.turns == 2

async def forgetful(base_url, api_key, messages, ground_truth):
    """Each of its two requests starts afresh."""
    import aiohttp

    assert ground_truth != "3"
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as http:
        for history in (messages, [{"role": "user", "content": "anew"}]):
            request = {"messages": history, "max_tokens": 4}
            answer = await http.post(f"{base_url}/chat/completions", json=request)
            reply = (await answer.json())["choices"][0]["message"]["content"]
    return len(reply)

def mixed(ground_truth):
    return [1, {"score": 2, "a": 4}, {"score": 3, "a": 6, "b": 1}, 4, {"score": 5}][int(ground_truth) % 5]

def look_up(word: str) -> str:
    """finds a word."""
    return word
'''


@pytest.fixture(autouse=True)
def own(task):
    Path("own.py").write_text(OWN)


def samples(name):
    return [json.loads(line) for line in Path(f"run/samples/{name}.jsonl").read_text().splitlines()]


def test_a_model_learns_in_an_environment(train):
    steps = train(
        "agent.environment=own.py:Vowels", "agent.turn_tokens=4", "reward.function=null", "run.steps=12"
    )
    scores = [step["critic/score/mean"] for step in steps]
    assert statistics.fmean(scores[-3:]) > scores[0] + 0.3
    assert all(step["training/rollout_probs_diff_mean"] < 1e-4 for step in steps)
    assert steps[0]["num_turns/min"] == steps[0]["num_turns/max"] == 2
    assert [message["role"] for message in samples("train_000001")[0]["messages"]] == [
        "user",
        "assistant",
    ] * 2


def test_an_outside_agents_rows_and_failures_and_its_reward_beside_a_function(train):
    validation, step = train(
        "agent.function=own.py:forgetful", "data.val=val.jsonl", "data.shuffle=false", "run.steps=1"
    )
    assert (step["reward/failures"], step["stop_reason/failed"], step["training/responses"]) == (4, 0.25, 24)
    assert step["critic/rewards/mean"] == pytest.approx(step["critic/score/mean"])
    assert step["critic/score/mean"] == pytest.approx(
        step["reward/agent/mean"] + step["reward/function/mean"]
    )
    assert step["training/rollout_probs_diff_mean"] < 1e-4
    assert validation["val-aux/val/reward/failures"] == 1
    assert [sample["failure"] is None for sample in samples("val_000000")] == [True, True, True, False, True]


@pytest.mark.parametrize("at_once", [4, 8])
def test_validation_scores_each_row_once_and_averages_a_key_over_the_rows_that_have_it(train, at_once):
    sizes = [f"rollout.max_sequences={at_once}", f"run.prompts_per_step={at_once}"]
    first, _ = train("reward.function=own.py:mixed", "data.val=val.jsonl", "run.steps=1", *sizes)
    assert [sample["reward"] for sample in samples("val_000000")] == [1, 2, 3, 4, 5]
    assert [first[f"val-aux/val/{name}/mean@1"] for name in "ab"] == [5, 1]
    assert first["val-core/val/reward/mean@1"] == 3


def test_the_end_id_is_trained_in_a_reply_and_not_in_a_prompt():
    row, end = Transcript(), tiny_models.EOS
    for _ in range(2):
        row.observe([7, end])
        row.act(Completion([7, end], [-1.0, -1.0], [0, 0], "stop"))
    episode = Episode(0, Prompt("here", [7, end], "set", None, {}, {}), [row], "", {"score": 1.0}, None)
    assert as_group([episode], Needs()).batch.flat("loss_mask").tolist() == [False, False, True, True] * 2


def advantages_of(lengths, scores, **options):
    """An episode has a row for each of its `lengths`. The batch also gets its loss weights."""
    objective = Objective(AlgorithmOptions(**options), CorrectionOptions(), on_policy=True, max_tokens=8)
    prompt = Prompt("here", [7], "set", None, {}, {})
    episodes = []
    for sizes, score in zip(lengths, scores, strict=True):
        rows = [
            Transcript([7] * (n + 1), [False] + [True] * n, [0.0] * (n + 1), [0] * (n + 1)) for n in sizes
        ]
        episodes.append(Episode(0, prompt, rows, "", score, None))
    batch, metrics = objective.with_advantages(join_groups([as_group(episodes, objective.needs)]), 0)
    return objective.with_loss_weights(batch), metrics


def by_turn(turns, turn_rewards):
    return 10 * turns + turn_rewards


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"advantage": "rloo", "overlong_buffer": 4},
        {"advantage": "reinforce_plus_plus", "advantage_options": {"gamma": 0.5}},
        {"advantage": "gdpo", "reward_parts": ("score", "style")},
        {"resample": "max_random"},
        {"aggregation": "seq-mean-token-mean"},
        {"aggregation": "seq-mean-token-sum"},
        {"aggregation": "seq-mean-token-sum-norm"},
    ],
)
def test_a_split_episode_counts_as_the_same_episode_in_one_row(options):
    scores = [{"score": 1.0, "style": 3.0}, {"score": 0.0, "style": 2.0}, {"score": 0.5, "style": 0.0}]
    whole, expected = advantages_of([[7], [2], [5]], scores, **options)
    split, metrics = advantages_of([[2, 4, 1], [2], [1, 4]], scores, **options)
    for name in ("advantages", "loss_weight"):
        torch.testing.assert_close(*(batch.where("loss_mask").flat(name) for batch in (split, whole)))
    assert metrics == pytest.approx(expected, abs=1e-6)


def test_an_episode_that_is_drawn_twice_weighs_twice():
    scores = [{"score": score} for score in (1.0, 0.0, 0.0)]
    batch, _ = advantages_of([[1, 3], [2], [5]], scores, resample="pow", aggregation="seq-mean-token-sum")
    assert batch.lengths.tolist() == [2, 4] * 3
    assert batch.where("loss_mask").flat("loss_weight").tolist() == pytest.approx([1 / 3] * 12)


def test_turns_are_numbered_and_rewarded_across_the_rows_of_an_episode():
    score = {"score": 3.0, "turn_rewards/0": 1.0, "turn_rewards/1": 2.0}
    batch, _ = advantages_of([[2, 1]], [score], advantage=by_turn)
    assert batch.where("loss_mask").flat("advantages").tolist() == [0, 1, 12]


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [({"turn_rewards/0": 1.0, "turn_rewards/1": 2.0, "turn_rewards/2": 3.0}, [1, 23, 12]), ({}, [0, 26, 10])],
)
def test_turns_keep_their_order_when_an_agent_returns_to_an_earlier_row(rewards, expected):
    objective = Objective(
        AlgorithmOptions(advantage=by_turn), CorrectionOptions(), on_policy=True, max_tokens=8
    )
    rows = [
        Transcript([7] * n, [False, True] * (n // 2), [0.0] * n, [0] * n, turns=turns)
        for n, turns in ((4, [0, 2]), (2, [1]))
    ]
    episode = Episode(0, Prompt("here", [7], "set", None, {}, {}), rows, "", {"score": 6.0, **rewards}, None)
    batch, _ = objective.with_advantages(join_groups([as_group([episode], objective.needs)]), 0)
    assert batch.where("loss_mask").flat("advantages").tolist() == expected


def test_the_prompt_shows_the_tools(train):
    template = f"data.chat_template={EXAMPLES / 'calculator/template.jinja'}"
    (step,) = train("agent.tools=own.py:look_up", template, "agent.call_format=llama", "run.steps=1")
    assert "finds a word." in samples("train_000001")[0]["prompt"]
    assert (step["reward/failures"], step["num_tool_calls/max"]) == (0, 0)


def test_the_engines_classifier_scores_as_transformers_does(train):
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "initializer_range": 0.5}
    config = transformers.DistilBertConfig(vocab_size=64, id2label={0: "bad", 1: "good"}, **sizes)
    torch.manual_seed(0)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    model.save_pretrained("classifier")
    tokenizer = tiny_models.tokenizer()
    tokenizer.chat_template = "{% for message in messages %}#{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained("classifier")
    train("reward.function=classifier", "classifier.path=classifier", "classifier.label=good", "run.steps=1")
    found = samples("train_000001")
    assert len({sample["reward"] for sample in found}) > 8
    for sample in found:
        text = f"#{sample['prompt'].removeprefix('u:').removesuffix('<end>a:')}#{sample['response']}"
        expected = model(torch.tensor([tokenizer.encode(text)])).logits.softmax(-1)[0, 1]
        assert sample["reward"] == pytest.approx(expected.item(), abs=1e-4)


def test_routes_and_sums_from_a_config_file(train):
    Path("sub").mkdir()
    Path("sub/one.py").write_text("def one(): return 1")
    Path("sub/config.yaml").write_text("reward: {weights: [2, 0], routes: {'tr*': 'one.py:one'}}")
    (step,) = train("reward.function=[auto, score.py:vowels]", "run.steps=1", file=Path("sub/config.yaml"))
    assert (step["critic/score/mean"], step["reward/auto/mean"]) == (2, 1)
    assert step["reward/vowels/characters/mean"] > 0


@pytest.mark.parametrize(
    ("overrides", "row", "message"),
    [
        ("reward.function=auto", {"data_source": "odd", "answer": 1}, "row 2: no reward is known.*'odd'"),
        ("reward.function=auto", {"data_source": "openai/gsm8k"}, "row 2: .*needs an answer"),
        ("agent.function=own.py:forgetful", {}, "row 2: no value for 'answer'"),
        (
            "agent.environment=own.py:Vowels agent.context_tokens=8",
            {"prompt": "x" * 8},
            "row 2: .*13 tokens.*agent.context",
        ),
        ("agent.environment=own.py:Vowels agent.context_tokens=999", {}, "over the model's context"),
        ("agent.tools=own.py:look_up", {}, "leaves out tools"),
        ("agent.max_turns=2", {}, "agent.max_turns: this has no effect"),
        ("judge.model=m", {}, "judge.model: this has no effect"),
        ("sandbox.timeout=1", {}, "sandbox.timeout: this has no effect"),
        ("reward.function=null", {}, "reward.function: this key is required"),
        ("reward.function=classifier", {}, "classifier.path"),
    ],
)
def test_a_fault_is_named_before_the_run_begins(train, overrides, row, message):
    rows = [{"prompt": "a", "data_source": "openai/gsm8k", "answer": 1}, {"prompt": "a", **row}]
    Path("train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    with pytest.raises(UserError, match=message):
        train(*overrides.split())
    assert not Path("run/config.yaml").exists()


@pytest.mark.parametrize("name", ["calculator", "openai_agent", "sentiment"])
def test_an_example_runs_on_a_tiny_model(train, ppo, name):
    """Its own data, tools and agent. The classifier of `sentiment` needs a network, so it only loads."""
    config = load_config(ppo.Config, EXAMPLES / name / "config.yaml")
    assert Path(config.data.train).is_file()
    if name == "sentiment":
        return
    smaller = ["model.overrides.max_position_embeddings=1024", "agent.context_tokens=1024", "run.steps=1"]
    smaller += [
        f"data.train={config.data.train}",
        "data.val=null",
        f"reward.function={config.reward.function or 'null'}",
    ]
    (step,) = train(
        *smaller, "agent.call_format=llama", "rollout.max_tokens=20", file=EXAMPLES / name / "config.yaml"
    )
    assert (step["reward/failures"], step["num_turns/min"] > 0) == (0, True)
