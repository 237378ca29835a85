"""Every algorithm, from the config."""

import json
import statistics
from pathlib import Path

import pytest

from treadle import algos
from treadle.protocol import UserError
from treadle.trainer import load_config
from treadle.trainer.objective.options import PRESETS

ROOT = Path(__file__).parent.parent
PLUGINS = ROOT / "examples/plugins/own.py"


def score(lines):
    return statistics.fmean(line["critic/score/mean"] for line in lines)


def samples(step):
    return [json.loads(line) for line in Path(f"run/samples/train_{step:06}.jsonl").read_text().splitlines()]


def add_column(name, value):
    rows = [json.loads(line) for line in Path("train.jsonl").read_text().splitlines()]
    Path("train.jsonl").write_text("".join(json.dumps(row | {name: value}) + "\n" for row in rows))


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "configs/recipes").glob("*.yaml")), ids=lambda file: file.stem
)
def test_each_recipe_raises_the_reward(train, recipe):
    lines = train("data.val=null", "run.steps=16", "actor.lr=5e-3", file=recipe)
    rewards = [line["critic/rewards/mean"] for line in lines]  # with the recipe's own penalties
    assert min(rewards[-2:]) > rewards[0] + 0.1


@pytest.mark.parametrize("advantage", algos.ADVANTAGES)
def test_each_estimator_gets_what_it_needs_and_learns(train, advantage):
    needs = ["algorithm.reward_parts=[score, characters]", "algorithm.advantage_options.weights=[1, 0.1]"]
    lines = train(
        f"algorithm.advantage={advantage}", "run.steps=12", "rollout.n=8", *needs * (advantage == "gdpo")
    )
    assert score(lines[-2:]) > score(lines[:1]) + 0.15


@pytest.mark.parametrize("loss", algos.POLICY_LOSSES)
def test_each_loss_learns_off_policy(train, loss):
    lines = train(
        f"algorithm.loss={loss}", "actor.minibatch=2", "actor.lr=5e-3", "run.steps=12", "rollout.n=8"
    )
    assert score(lines[-2:]) > score(lines[:1]) + 0.15
    assert all(line["actor/ppo_kl"] for line in lines[:3])


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_trains_and_reports_the_mismatch(train, preset):
    (line,) = train(f"correction.preset={preset}", "run.steps=1")
    assert line["actor/grad_norm"] > 0
    assert abs(line["rollout_corr/kl"]) < 1e-5
    assert line.get("rollout_corr/rollout_is_mean", 0) == pytest.approx(
        int("weights" in PRESETS[preset]), abs=1e-4
    )
    assert line.get("rollout_corr/rollout_rs_masked_fraction") == (0 if "reject" in PRESETS[preset] else None)
    assert "timing_s/old_log_prob" not in line


def test_remax_measures_against_the_greedy_answer_and_does_not_train_on_it(train):
    Path("score.py").write_text("def vowels(solution_str): return sum(map(ord, solution_str))")
    options = (
        "data.val=train.jsonl",
        "data.shuffle=false",
        "run.prompts_per_step=1",
        "rollout.n=1",
        "run.steps=1",
    )
    _, line = train("algorithm.advantage=remax", *options)
    greedy = json.loads(Path("run/samples/val_000000.jsonl").read_text().splitlines()[0])
    assert line["training/responses"] == 1
    assert line["critic/advantages/mean"] == samples(1)[0]["reward"] - greedy["reward"] != 0


def test_filtered_groups_are_replaced_and_no_prompt_is_passed_over(train):
    Path("score.py").write_text(
        "def vowels(solution_str, ground_truth):\n"
        "    return sum(map(ord, solution_str)) * (ground_truth in '1348')"
    )
    options = (
        "data.shuffle=false",
        "run.steps=null",
        "data.epochs=2",
        "run.prompts_per_step=3",
        "actor.lr=1e-4",
    )
    lines = train("algorithm.filter_groups=score", *options)
    assert [line["training/responses"] for line in lines] == [12, 12, 8]
    seen = [sample["ground_truth"] for line in lines for sample in samples(line["step"])[::4]]
    assert sorted(seen) == sorted("0123456789" * 2)


def test_a_step_gives_up_on_filtering_at_its_limit(train, capsys):
    Path("score.py").write_text("def vowels(): return 1")
    (line,) = train("algorithm.filter_groups=score", "algorithm.filter_rounds=3", "run.steps=1")
    assert (line["training/responses"], len(samples(1))) == (0, 3 * 4 * 4)
    assert "nothing to train on" in capsys.readouterr().out


def test_the_critic_warms_up_alone_and_the_rates_follow_their_schedules(train):
    schedule = ("actor.schedule=linear", "critic.warmup_steps=2", "critic.lr=1e-3")
    lines = train("algorithm.advantage=gae", "algorithm.critic_warmup=2", "run.steps=4", *schedule)
    assert [line.get("actor/lr") for line in lines] == [None, None, 5e-3, 2.5e-3]
    assert [line["critic/lr"] for line in lines] == [5e-4, 1e-3, 1e-3, 1e-3]
    assert lines[0]["critic/values/mean"] == 0 < lines[2]["critic/values/mean"]


def test_a_warm_up_that_takes_all_steps_of_the_epochs_is_refused(train):
    with pytest.raises(UserError, match="leaves the actor none of the run's 3 steps"):
        train("algorithm.advantage=gae", "algorithm.critic_warmup=3", "run.steps=null")


def test_an_entropy_bonus_keeps_the_entropy_up_and_top_entropy_narrows_the_loss(train):
    plain = train("run.steps=8", "run.dir=plain")
    assert (
        train("run.steps=8", "algorithm.entropy_coef=2")[-1]["actor/entropy"]
        > plain[-1]["actor/entropy"] + 0.1
    )
    (narrow,) = train("run.steps=1", "algorithm.top_entropy=0.1", "run.dir=narrow")
    assert narrow["actor/grad_norm"] > 1.5 * plain[0]["actor/grad_norm"]  # a mean of fewer tokens is noisier


def test_own_functions_get_columns_and_options_and_report_metrics(train):
    add_column("level", 2)
    (plain,) = train("run.steps=1", "run.dir=plain")
    own = (f"algorithm.advantage={PLUGINS}:by_difficulty", f"algorithm.loss={PLUGINS}:curious")
    lines = train(
        *own, "algorithm.advantage_options.power=3", "algorithm.loss_options.bonus=1e-3", "run.steps=12"
    )
    assert lines[0]["critic/advantages/max"] == pytest.approx(8 * plain["critic/advantages/max"])
    assert lines[0]["actor/extra_credit"] == pytest.approx(1e-3 * lines[0]["actor/entropy"], rel=0.01)
    assert score(lines[-2:]) > score(lines[:1]) + 0.15


def test_naming_an_input_is_enough_to_get_it(train):
    add_column("topic", "sums")
    Path("score.py").write_text(
        "def vowels(solution_str): return {'score': len(solution_str), 'turn_rewards': [5]}"
    )
    Path("own.py").write_text("""
def advantage(scores, entropy, values, turn_rewards, topic):
    assert list(topic) == ["sums"] * len(scores)
    return scores - scores.mean(), {"entropy": entropy, "turn": turn_rewards.sum(1), "constant": 3}

def loss(logp, advantages, ref_logp, rollout_logp, sum_prob_squared, topic, mask):
    gaps = (logp - ref_logp).abs() + (logp - rollout_logp).abs()
    return -logp * advantages, {"gaps": gaps, "squares": sum_prob_squared, "constant": 2.0}
""")
    own = ("algorithm.advantage=own.py:advantage", "algorithm.loss=own.py:loss")
    (line,) = train(*own, "run.steps=1", "actor.micro_batch_tokens=30")
    assert line["advantage/entropy"] == pytest.approx(line["actor/entropy"])
    assert (line["advantage/turn"], line["advantage/constant"], line["actor/constant"]) == pytest.approx(
        (5, 3, 2)
    )
    assert line["actor/gaps"] < 1e-5
    assert 1 / 51 < line["actor/squares"] < 0.1
    assert line["critic/grad_norm"] > 0


@pytest.mark.parametrize(
    ("override", "source", "message"),
    [
        ("algorithm.loss", "def f(logp, levle): pass", "row 1: .* takes 'levle'"),
        (
            "algorithm.loss",
            "def f(logp): return logp.mean()",
            r"the loss of .*own.py:f must be a tensor of \[rows\]",
        ),
        ("algorithm.advantage", "def f(scores): return scores / 0", "not all finite"),
        (
            "algorithm.advantage",
            "def f(scores, *, k): pass",
            r"algorithm.advantage_options.k: .* needs this option",
        ),
        ("algorithm.loss", "def f(old_logp): return old_logp", "has no gradient"),
        ("algorithm.loss", "def f(logp): return logp.sun()", r"failed: AttributeError.*own.py, line 1"),
        ("algorithm.advantage", "import nothing_here", "cannot load .*nothing_here.*line 1"),
    ],
)
def test_a_faulty_function_is_explained(train, override, source, message):
    Path("own.py").write_text(source)
    with pytest.raises(UserError, match=message):
        train(f"{override}=own.py:f")


def test_a_response_without_a_part_that_is_needed_counts_as_failed(train):
    with pytest.raises(UserError, match="no finite 'style', which the algorithm reads"):
        train("algorithm.advantage=gdpo", "algorithm.reward_parts=[score, style]")
    Path("score.py").write_text(
        "def vowels(solution_str): return {'score': 1, 'style': float('nan' if 'a' in solution_str else 1)}"
    )
    for line in train("algorithm.advantage=gdpo", "algorithm.reward_parts=[score, style]"):
        assert 0 < line["reward/failures"] == 16 - line["training/responses"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.advantage=rloo rollout.n=1", "rollout.n: rloo compares"),
        (
            "algorithm.advantage=remax algorithm.filter_groups=score rollout.n=1",
            "rollout.n: algorithm.filter_groups",
        ),
        ("algorithm.advantage=grop", "algorithm.advantage: 'grop' is not one of"),
        ("algorithm.advantage=gdpo", "algorithm.reward_parts: gdpo needs"),
        ("algorithm.reward_parts=[a]", "algorithm.reward_parts: this has no effect with grpo"),
        (
            "algorithm.advantage=gdpo algorithm.reward_parts=a algorithm.overlong_buffer=2",
            "algorithm.overlong_buffer",
        ),
        (
            "algorithm.advantage_options.gamma=0.9",
            "advantage_options.gamma: unknown option. grpo takes divide_by_std",
        ),
        ("algorithm.clip_high=0.3", "Did you mean .*algorithm.loss_options.clip_high"),
        ("algorithm.loss_options.clip_high=wide", "algorithm.loss_options.clip_high: .*number"),
        ("algorithm.loss_options.ratio_cap=0.5", "algorithm.loss_options: ratio_cap is 0.5"),
        ("algorithm.loss=kl_cov algorithm.loss_options.fraction=2", "algorithm.loss_options: fraction is 2"),
        ("algorithm.advantage=gae algorithm.advantage_options.gamma=99", "gamma is 99"),
        ("algorithm.loss_options.clip_high=-3", "clip_high is -3"),
        ("correction.preset=bypass_ppo_clip correction.mode=bypass correction.weights=token", "with bypass"),
        ("algorithm.critic_warmup=1", "algorithm.critic_warmup: this has no effect"),
        ("algorithm.advantage=gae algorithm.critic_warmup=3", "leaves the actor none"),
        ("algorithm.reward_kl_target=0.1", "without algorithm.reward_kl_coef"),
        ("algorithm.length_norm=10", "algorithm.length_norm: this has no effect with token-mean"),
        ("algorithm.overlong_buffer=9", "cannot be over rollout.max_tokens"),
        ("reference.offload_model=true", "reference.offload_model: this has no effect"),
        ("actor.min_lr_ratio=0.1", "min_lr_ratio has no effect"),
        ("correction.preset=tis", "correction.preset: 'tis' is not one of"),
        ("correction.preset=bypass_pg_is algorithm.loss=gspo", "algorithm.loss: the preset"),
        ("correction.mode=bypass correction.weights=token", "correction.weights: with bypass"),
        ("correction.preset=bypass_pg_is correction.normalize=true", "correction.normalize: "),
        ("correction.cap=3", "correction.cap: this has no effect"),
        ("correction.reject.token_k1=2", "correction.reject: the rule token_k1 needs keep_between"),
        ("correction.reject.token_k9=2", "correction.reject: rule is 'token_k9'"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_by_name(ppo, task, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(ppo.Config, None, [*task, *overrides.split()])
