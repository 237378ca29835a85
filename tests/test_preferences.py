"""`treadle dpo` and `treadle reward_model`, beside TRL and plain transformers."""

import json
import math
import random
from pathlib import Path

import datasets
import pytest
import tiny_models
import torch
import transformers
import trl

from treadle import trainer
from treadle.protocol import DataProto, UserError

CONFIGS = Path(__file__).parent.parent / "configs/preferences"
TRL = {
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "max_steps": 3,
    "logging_steps": 1,
    "report_to": "none",
}
TRL |= {"per_device_train_batch_size": 7, "use_cpu": True, "bf16": False, "save_strategy": "no"}
SAME = ["run.steps=3", "run.prompts_per_step=7", "actor.lr=1e-3", "actor.micro_batch_tokens=48"]


def pairs(count, seed=0):
    """Vowels are preferred."""
    generator = random.Random(seed)

    def word(letters):
        return "".join(generator.choices(letters, k=generator.randint(2, 9)))

    return [
        {"prompt": word("0123"), "chosen": word("eiouk"), "rejected": word("klmne")} for _ in range(count)
    ]


def as_chats(rows, *, whole=False):
    def chat(row, side):
        return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]

    sides = [{side: chat(row, side)[0 if whole else 1 :] for side in ("chosen", "rejected")} for row in rows]
    return [
        both | ({} if whole else {"prompt": chat(row, "chosen")[:1]})
        for row, both in zip(rows, sides, strict=True)
    ]


def weights(folder):
    return Path(folder, "model/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("ours", "theirs", "scale"),
    [("dpo", "sigmoid", 1), ("ipo", "ipo", 1), ("sppo", "sppo_hard", 2)],  # TRL adds up a pair's two rows
)
def test_losses_and_gradients_equal_trl_s(fit, ours, theirs, scale):
    rows, path = as_chats(pairs(7)), tiny_models.folder()
    _, *steps = fit("dpo", rows, *SAME, f"preference.loss={ours}", "preference.beta=0.3")
    config = trl.DPOConfig("trl", loss_type=[theirs], beta=0.3, **TRL)
    data, tokenizer = datasets.Dataset.from_list(rows), tiny_models.tokenizer()
    peer = trl.DPOTrainer(
        tiny_models.plain(path),
        tiny_models.plain(path),
        config,
        train_dataset=data,
        processing_class=tokenizer,
    )
    peer.train()
    for step, logged in zip(steps, peer.state.log_history[:3], strict=True):
        assert scale * step["actor/loss"] == pytest.approx(logged["loss"], rel=2e-4)
        assert scale * step["actor/grad_norm"] == pytest.approx(logged["grad_norm"], rel=2e-4)
    assert steps[2]["actor/loss"] < 0.95 * steps[0]["actor/loss"]


def test_each_form_of_a_pair_gives_the_same_loss(fit):
    rows = pairs(5)
    with_prompt = [
        whole | {"prompt": row["prompt"]} for row, whole in zip(rows, as_chats(rows, whole=True), strict=True)
    ]
    forms = [rows, as_chats(rows), as_chats(rows, whole=True), with_prompt]
    assert (
        len({fit("dpo", form, *SAME, f"run.dir={at}")[-1]["actor/loss"] for at, form in enumerate(forms)})
        == 1
    )

    rows = [
        {"prompt": row["prompt"], "chosen": f" {row['chosen']}", "rejected": f" {row['rejected']}"}
        for row in rows
    ]
    joined = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]
    one, other = (
        fit("dpo", form, *SAME, "data.raw_text=true", f"run.dir={len(form[0])}t") for form in (rows, joined)
    )
    assert one[-1]["actor/loss"] == other[-1]["actor/loss"]


@pytest.mark.parametrize(
    ("name", "figures"), [("dpo", "val-aux/val/accuracy"), ("reward_model", "val-core/val/accuracy")]
)
@pytest.mark.parametrize("options", [[], ["model.lora_rank=8", "model.lora_export=merged"]])
def test_it_improves_on_held_out_pairs_and_resumes_exactly(fit, name, figures, options):
    rows, val = pairs(100), pairs(40, seed=1)
    options = [*options, "actor.lr=1e-2", "run.prompts_per_step=16", "data.epochs=2"]
    first, *_, last = fit(name, rows, *options, "run.dir=whole", val=val)
    assert first[figures] < 0.7 < 0.85 < last[figures]
    loss = next(key for key in last if key.endswith("/val/loss"))
    assert last[loss] < 0.6 * first[loss]
    for steps in (3, 8, 100):
        fit(name, rows, *options, f"run.steps={steps}", val=val)
    assert weights("run") == weights("whole")


def test_transformers_and_ppo_give_a_reward_model_s_own_scores(fit, run_app):
    rows, start = pairs(9), tiny_models.save("start")
    unpadded = tiny_models.tokenizer()
    unpadded.pad_token = None
    unpadded.save_pretrained(start)
    *_, last = fit("reward_model", rows, *SAME, "actor.lr=1e-2", f"model.path={start}")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("run/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")

    def scores(chats):
        return model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]

    chosen, rejected = (
        scores([row[side] for row in as_chats(rows, whole=True)]) for side in ("chosen", "rejected")
    )
    loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean().item()
    assert last["val-aux/val/loss"] == pytest.approx(loss, rel=1e-4)
    assert loss < 0.9 * math.log(2)

    policy = [
        f"model.path={tiny_models.folder()}",
        "model.dtype=float32",
        "data.train=train.jsonl",
        "run.steps=1",
    ]
    sampling = [
        "rollout.backend=native",
        "rollout.n=2",
        "rollout.max_tokens=4",
        "run.dir=ppo",
        "data.shuffle=false",
    ]
    run_app("ppo", *policy, *sampling, "reward.function=classifier", "classifier.path=run/model")
    samples = [json.loads(line) for line in Path("ppo/samples/train_000001.jsonl").read_text().splitlines()]
    played = [
        {"prompt": rows[s["group"]]["prompt"], "chosen": s["response"], "rejected": ""} for s in samples
    ]
    expected = scores([row["chosen"] for row in as_chats(played, whole=True)])
    assert [sample["reward"] for sample in samples] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ["dpo", "reward_model"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "x", "chosen": "y", "rejected": "y"}, "'chosen' and 'rejected' are the same"),
        ({"prompt": "x", "chosen": "y", "rejected": [{"role": "assistant", "content": "y"}]}, "are the same"),
        ({"prompt": "x", "chosen": "y"}, "no value for 'rejected'"),
        ({"chosen": "y", "rejected": "z"}, "no value for 'prompt'"),
        (
            {side: [{"role": "user", "content": side}] for side in ("chosen", "rejected")},
            "same up to a turn of the assistant",
        ),
    ],
)
def test_a_bad_pair_is_named(fit, name, row, message):
    with pytest.raises(UserError, match=f"train.jsonl, row 3: .*{message}"):
        fit(name, [*pairs(2), row])


def test_a_classifier_of_several_labels_needs_a_new_head(fit):
    classifier = transformers.AutoModelForSequenceClassification
    classifier.from_pretrained(tiny_models.folder(), num_labels=2).save_pretrained("two")
    tiny_models.tokenizer().save_pretrained("two")
    with pytest.raises(UserError, match=r"has 2 labels.*model.overrides.num_labels=1"):
        fit("reward_model", pairs(2), "model.path=two")
    fit("reward_model", pairs(2), "model.path=two", "model.overrides.num_labels=1")
    assert classifier.from_pretrained("run/model").score.out_features == 1


def test_scored_responses_become_pairs_or_win_rates():
    scores = {"groups": [5, 5, 5, 5, 6, 6, 7, 7], "scores": [1.0, 3.0, 3.0, 0.0, 2.0, 2.0, 0.0, math.inf]}
    batch = DataProto.from_lists({"tokens": [[row] for row in range(8)]}, scores)
    paired = trainer.as_comparisons(batch, trainer.PreferenceOptions().as_loss())
    assert paired.flat("tokens").tolist() == [1, 0, 1, 3, 7, 6]
    rated = trainer.as_comparisons(batch, trainer.PreferenceOptions(loss="sppo").as_loss())
    assert rated.flat("tokens").tolist() == [0, 1, 2, 3, 6, 7]
    assert rated["win_rates"].tolist() == pytest.approx([1 / 3, 2.5 / 3, 2.5 / 3, 0, 0, 1])


@pytest.mark.parametrize("form", ["spin", "sppo", "online_dpo"])
def test_an_online_form_improves_the_held_out_reward_and_resumes_exactly(run_app, task, form):
    Path("train.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{i}?", "answer": "eeeeeee"}) + "\n" for i in range(9))
    )
    options = [
        *task,
        "data.val=val.jsonl",
        "validation.temperature=1",
        "validation.n=8",
        "run.prompts_per_step=4",
    ]
    options += ["actor.minibatch=2", "actor.lr=3e-3" if form == "spin" else "actor.lr=1e-2"]
    file = CONFIGS / f"{form}.yaml"
    first, *_, last = run_app("dpo", *options, "run.steps=10", "run.dir=whole", file=file)
    assert last["val-core/val/reward/mean@8"] > first["val-core/val/reward/mean@8"] + 0.25
    for steps in (4, 10):
        run_app("dpo", *options, f"run.steps={steps}", file=file)
    assert weights("run") == weights("whole")


def test_spin_needs_no_reward_and_prefers_the_answer_as_a_pair_in_the_data_would(run_app, fit, task):
    options = [key for key in task if not key.startswith("reward.")] + ["run.steps=1", "rollout.n=1"]
    (step,) = run_app("dpo", *options, "preference.chosen=answer", "rollout.top_k=1")
    assert "critic/score/mean" not in step
    assert step["training/compared_rows"] == 8
    assert step["actor/loss"] == pytest.approx(math.log(2))
    assert step["actor/grad_norm"] > 0


@pytest.mark.parametrize(
    ("answer", "message"),
    [("y" * 300, "over the model's context"), (" ", "text of a response"), (["y"], "text of a response")],
)
def test_spin_names_an_answer_that_cannot_be_a_response_before_it_starts(run_app, task, answer, message):
    with Path("train.jsonl").open("a") as file:
        file.write(json.dumps({"prompt": "x", "answer": answer}))
    with pytest.raises(UserError, match=f"train.jsonl, row 11: .*{message}"):
        run_app("dpo", *task, "reward.function=null", "preference.chosen=answer")
    assert not Path("run").exists()


def test_spin_ends_the_answer_to_a_message_as_the_template_does_also_with_raw_text(run_app, task):
    Path("train.jsonl").write_text(json.dumps({"prompt": [{"role": "user", "content": "x"}], "answer": "y"}))
    options = [*task, "reward.function=null", "preference.chosen=answer", "run.prompts_per_step=1"]
    for raw in (False, True):
        run_app("dpo", *options, "run.steps=1", f"data.raw_text={raw}", f"run.dir=raw_{raw}")
    assert weights("raw_True") == weights("raw_False")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["rollout.n=1"], "rollout.n"),
        (["reward.function=null"], "reward.function: name what ranks"),
        (["preference.chosen=answer"], "only scores data.val"),
        (["reference.offload_model=true"], "no effect with preference.reference=step"),
        (["preference.loss=ipo", "preference.label_smoothing=0.1"], "no effect with ipo"),
        (["data.chosen_key=x"], "data.chosen_key: unknown key"),
    ],
)
def test_an_online_form_that_makes_no_sense_is_refused(run_app, task, options, message):
    with pytest.raises(UserError, match=message):
        run_app("dpo", *task, *options)
