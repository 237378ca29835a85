"""The app, from a config to a trained model."""

import json
import shutil
import statistics
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file

from treadle import trainer
from treadle.protocol import UserError


def reward(lines):
    return statistics.fmean(line["critic/rewards/mean"] for line in lines)


def samples(name):
    return [json.loads(line) for line in Path(f"run/samples/{name}.jsonl").read_text().splitlines()]


def weights(folder):
    return load_file(f"{folder}/model/model.safetensors")


def untimed(lines):
    return [{k: v for k, v in line.items() if not k.startswith(("timing_s/", "perf/"))} for line in lines]


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_sampler_and_engine_agree_at_every_step(train, family):
    sampling = ("rollout.temperature=0.6", "rollout.top_p=0.8", "rollout.top_k=5")
    Path("score.py").write_text(
        "import zlib\ndef vowels(solution_str): return zlib.crc32(solution_str.encode()) % 9"
    )
    lines = train(f"model.path={tiny_models.folder(family, spread=0.03)}", "actor.lr=1e-3", *sampling)
    assert all(line["actor/grad_norm"] > 0 for line in lines)
    assert all(line["training/rollout_probs_diff_mean"] < 1e-5 for line in lines)


def test_the_run_folder_keeps_the_contract(train, ppo, capsys):
    lines = train("data.val=val.jsonl", "run.steps=5", "run.eval_every=2", "run.save_every=1")
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4, 5]
    assert [line["step"] for line in lines if "val-core/val/reward/mean@1" in line] == [0, 2, 4, 5]
    names = """critic/rewards/mean response_length/mean actor/pg_loss actor/grad_norm actor/entropy
        timing_s/step timing_s/gen perf/throughput
        training/rollout_probs_diff_mean reward/characters/mean"""
    assert all(isinstance(line[name], float) for line in lines[1:] for name in names.split())

    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step_000004", "step_000005"]
    assert trainer.load_config(ppo.Config, Path("run/config.yaml")).run.eval_every == 2
    assert statistics.fmean(s["reward"] for s in samples("train_000003")) == pytest.approx(reward(lines[3:4]))
    assert "step 3/5  reward" in (shown := capsys.readouterr().out)
    assert "tokens/s" in shown
    assert " left" in shown

    # The exported model, in plain transformers, gives the answers of the last validation.
    model, tokenizer = tiny_models.plain("run/model"), transformers.AutoTokenizer.from_pretrained("run/model")
    assert [s["ground_truth"] for s in samples("val_000005")] == list("01234")
    for sample in samples("val_000005"):
        prompt = tokenizer(sample["prompt"], return_tensors="pt").input_ids
        answer = model.generate(prompt, do_sample=False, max_new_tokens=8)[0, prompt.shape[1] :]
        assert tokenizer.decode(answer, skip_special_tokens=True) == sample["response"]


def test_validation_has_sampling_settings_of_its_own(train):
    settings = ("validation.n=3", "validation.temperature=2", "validation.max_tokens=2")
    lines = train("data.val=val.jsonl", "run.steps=1", *settings)
    assert "val-core/val/reward/mean@3" in lines[0]
    assert lines[0]["val-aux/val/response_length/mean"] <= 2 < lines[1]["response_length/mean"]
    assert len(samples("val_000000")) == 15
    assert len({sample["response"] for sample in samples("val_000000")}) > 5


def test_epochs_train_each_prompt_that_many_times(train):
    lines = train("run.steps=null", "data.epochs=3")
    assert [line["training/epoch"] for line in lines] == [0, 0, 1, 1, 1, 2, 2, 2]
    answers = [sample["ground_truth"] for line in lines for sample in samples(f"train_{line['step']:06}")]
    assert sorted(answers) == sorted("0123456789" * 3 * 4)


def test_the_kl_starts_at_zero_and_holds_the_policy_back(train):
    free = train("run.steps=12", "algorithm.kl_coef=1e-9", "run.dir=free")
    held = train("run.steps=12", "algorithm.kl_coef=5", "run.dir=held")
    assert abs(free[0]["actor/kl_loss"]) < 1e-6
    assert held[-1]["actor/kl_loss"] < free[-1]["actor/kl_loss"] / 4


def test_leaving_out_rows_without_advantage_changes_no_weight(train, monkeypatch):
    Path("score.py").write_text(
        "def vowels(solution_str, ground_truth): return len(solution_str) * (ground_truth < '3')"
    )
    options = ("run.steps=6", "run.prompts_per_step=2", "actor.lr=1e-3", "actor.weight_decay=0.1")
    lines = train(*options, "run.dir=skipping")
    assert 0 < sum(line["actor/grad_norm"] == 0 for line in lines) < 6
    monkeypatch.setattr(trainer.Objective, "for_actor", lambda _, part: part)
    train(*options, "run.dir=whole")
    torch.testing.assert_close(weights("skipping"), weights("whole"), rtol=0, atol=2e-5)


def test_failed_rewards_are_counted_and_left_out_of_the_baseline(train):
    """All other rewards are 1, so a failure that was scored as anything else would give a gradient."""
    Path("score.py").write_text("""
import time, zlib
def vowels(solution_str):
    case = zlib.crc32(solution_str.encode()) % 10
    time.sleep(1000 * (case == 0))
    return 1 / 0 if case == 1 else float("nan") if case == 2 else 1
""")
    lines = train("reward.timeout=1", "data.val=val.jsonl")
    failures = []
    for line in lines[1:]:
        failed = [sample for sample in samples(f"train_{line['step']:06}") if sample["reward"] is None]
        assert line["reward/failures"] == len(failed)
        assert (line["critic/rewards/min"], line["actor/grad_norm"]) == (1, 0)
        failures += [sample["failure"] for sample in failed]
    assert all(any(kind in text for text in failures) for kind in ("no answer", "ZeroDivisionError", "nan"))


def test_a_step_whose_rewards_all_fail_is_survived_but_not_three(train):
    source = "def vowels(solution_str, ground_truth): return 1 / (ground_truth not in {!r})"
    options = ("data.shuffle=false", "run.prompts_per_step=1", "run.steps=6")
    Path("score.py").write_text(source.format("124"))
    assert [line["reward/failures"] for line in train(*options)] == [0, 4, 4, 0, 4, 0]
    Path("score.py").write_text(source.format("123"))
    with pytest.raises(UserError, match=r"(?s)3 steps in a row.*row 4: ZeroDivisionError.*score.py, line 1"):
        train(*options, "run.dir=other")


@pytest.mark.parametrize("stop", [2, 5])
@pytest.mark.parametrize(
    "overrides",
    [
        [],
        [
            "algorithm.advantage=gae",
            "algorithm.reward_kl_coef=0.1",
            "algorithm.reward_kl_target=0.01",
            "algorithm.reward_kl_horizon=20",
            "actor.warmup_steps=4",
            "actor.schedule=cosine",
            "algorithm.resample=pow",
            "actor.minibatch=2",
            "model.dtype=bfloat16",
        ],
    ],
)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(train, overrides, stop, monkeypatch):
    options = ("run.steps=7", f"run.save_every={stop}", "run.eval_every=3", "data.val=val.jsonl", *overrides)
    unbroken = train(*options, "run.dir=unbroken")
    real, steps = trainer.Objective.with_advantages, iter(range(stop + 1))
    with monkeypatch.context() as patch:
        # It dies after writing the metrics of a step that no checkpoint holds.
        patch.setattr(
            trainer.Objective,
            "with_advantages",
            lambda *a: real(*a) if next(steps, None) is not None else 1 / 0,
        )
        with pytest.raises(ZeroDivisionError):
            train(*options)
    assert untimed(train(*options)) == untimed(unbroken)
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)


def test_a_finished_run_stays_as_it_is_and_can_be_made_longer(train):
    lines, before = train(), weights("run")
    assert train() == lines
    torch.testing.assert_close(weights("run"), before, rtol=0, atol=0)
    longer = train("run.steps=4")
    assert (longer[:3], longer[3]["step"]) == (lines, 4)


def test_a_folder_of_another_run_or_of_the_user_is_left_alone(train):
    lines = train()
    for override, message in [
        ("run.seed=1", "run.seed: this is 1"),
        (f"model.path={tiny_models.folder('qwen2')}", "model.path: "),
        ("data.train=val.jsonl", "not the prompts"),
    ]:
        with pytest.raises(UserError, match=message):
            train(override)
    assert train() == lines
    Path("mine/model").mkdir(parents=True)
    with pytest.raises(UserError, match="would replace its model"):
        train("run.dir=mine")


def test_a_finished_run_without_its_checkpoints_is_not_replaced(train):
    train()
    before = Path("run/metrics.jsonl").read_text()
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UserError, match="holds a finished run"):
        train("run.seed=1")
    assert Path("run/metrics.jsonl").read_text() == before


def test_a_damaged_checkpoint_is_named_and_the_one_before_still_serves(train):
    lines = train("run.save_every=1")
    (part,) = Path("run/checkpoints/step_000003/actor").glob("*.distcp")
    part.write_bytes(part.read_bytes()[:5000])
    with pytest.raises(UserError, match="step_000003 is damaged"):
        train()
    shutil.rmtree("run/checkpoints/step_000003")
    Path("run/metrics.jsonl").write_text(Path("run/metrics.jsonl").read_text() + '\n{"step": 4, "cut')
    assert untimed(train()) == untimed(lines)


def test_the_rate_stays_on_its_schedule_when_a_resume_changes_the_number_of_steps(train):
    options = ("actor.schedule=linear", "run.steps=null")
    train(*options, "run.prompts_per_step=2")
    lines = train(*options, "run.prompts_per_step=10", "data.epochs=3")
    assert [line["actor/lr"] for line in lines[5:]] == pytest.approx([1e-2 * 2 / 7, 1e-2 / 7])
