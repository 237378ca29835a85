"""`treadle distill` on tiny models, against transformers and the formulas."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers

from treadle import trainer
from treadle.engines import Engine
from treadle.protocol import UserError

TEACHER, OTHER = (tiny_models.folder(family) for family in ("qwen2", "gpt2"))
REWARD = "reward.function=score.py:vowels"


@pytest.fixture
def distill(app, task):
    """Runs the app with no reward, and gives the lines of its metrics."""

    def distill(*overrides):
        given = [word for word in task if word != REWARD]
        config = trainer.load_config(
            app("distill").Config, None, [*given, f"teacher.path={TEACHER}", *overrides]
        )
        asyncio.run(app("distill").train(config))
        return [json.loads(line) for line in (config.run.dir / "metrics.jsonl").read_text().splitlines()]

    return distill


@pytest.fixture
def batches(monkeypatch):
    """Those that the student is updated on."""
    seen, update = [], Engine.update
    monkeypatch.setattr(
        Engine, "update", lambda self, batch, *rest: seen.append(batch) or update(self, batch, *rest)
    )
    return seen


def log_probs(model, batch, temperature):
    """`[trained tokens, vocabulary]`."""
    logits = torch.cat([model(row[None]).logits[0].roll(1, 0) for row in batch["tokens"].unbind()])
    return (logits[batch.flat("loss_mask")] / temperature).log_softmax(1)


def sampled(batch):
    return batch.flat("tokens")[batch.flat("loss_mask"), None].long()


def with_sources(*sources):
    rows = [{"prompt": f"{i}+1=", "data_source": sources[i % len(sources)]} for i in range(4)]
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def resized(path, size):
    model = tiny_models.plain(path)
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained(folder := f"resized{size}")
    tiny_models.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("top_k", ["null", "32"])
def test_the_held_out_kl_falls_and_a_resumed_run_equals_an_unbroken_one(distill, top_k):
    common = [f"distill.top_k={top_k}", "data.val=val.jsonl", "validation.n=16", "rollout.n=16"]
    common += ["rollout.max_tokens=2", "actor.lr=3e-3"]  # so small a student cannot learn longer responses
    whole = distill(*common, "run.steps=8")
    before, after = (line["val-core/val/teacher_kl"] for line in (whole[0], whole[-1]))
    assert 0 < after < 0.75 * before
    assert not [
        name for line in whole for name in line if name.startswith("critic/") or "reward/mean" in name
    ]

    distill(*common, "run.dir=broken", "run.steps=5")
    resumed = distill(*common, "run.dir=broken", "run.steps=8")
    assert resumed[-1]["val-core/val/teacher_kl"] == after
    weights = (tiny_models.plain(f"{folder}/model").state_dict() for folder in ("run", "broken"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "temperature"),
    [([], 0.7), (["distill.top_k=51", "teacher.temperature=0.5"], 0.5), ([REWARD, "distill.coef=0.3"], 0.7)],
    ids=str,
)
def test_the_gradient_is_that_of_the_formula(distill, batches, overrides, temperature):
    (line,) = distill("run.steps=1", "rollout.temperature=0.7", *overrides)
    (batch,), student = batches, tiny_models.plain(tiny_models.folder(spread=0.02))
    ours, theirs = (
        log_probs(student, batch, 0.7),
        log_probs(tiny_models.plain(TEACHER), batch, temperature).detach(),
    )
    logp = ours.gather(1, sampled(batch))[:, 0]
    gap = logp.detach() - theirs.gather(1, sampled(batch))[:, 0]
    if "distill.top_k=51" in overrides:  # the whole vocabulary
        loss = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")
        assert line["actor/distill_loss"] == pytest.approx(loss.item(), rel=1e-3)
    elif REWARD in overrides:
        advantages = batch.flat("advantages")[batch.flat("loss_mask")]
        assert advantages.any()
        loss = ((0.3 * gap - advantages) * logp).mean()
    else:
        loss = (gap * logp).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in student.parameters()])
    assert line["actor/teacher_kl"] == pytest.approx(gap.mean().item(), rel=1e-4)
    assert line["actor/grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


def test_the_held_out_figure_estimates_the_kl_at_the_temperature_of_sampling(distill):
    Path("val.jsonl").write_text('{"prompt": "1+1="}\n')
    options = ["data.val=val.jsonl", "validation.n=400", "rollout.max_tokens=1", "rollout.temperature=0.6"]
    found = distill(*options, "run.steps=1")[0]["val-core/val/teacher_kl"]
    prompt = torch.tensor([tiny_models.tokenizer().encode("u:1+1=<end>a:")])
    ours, theirs = (
        (tiny_models.plain(path)(prompt).logits[0, -1].detach() / 0.6).log_softmax(0)
        for path in (tiny_models.folder(spread=0.02), TEACHER)
    )
    kl = ours.exp() @ (ours - theirs)
    error = (ours.exp() @ (ours - theirs - kl).square() / 400).sqrt()
    assert abs(found - kl) < 3 * error < kl / 3


def test_each_row_gets_the_teacher_of_its_source(distill, batches):
    with_sources("a", "b", "c")
    distill(f"teacher.by_source.b={OTHER}", "data.shuffle=false", "run.steps=1")
    (batch,) = batches
    teachers = {path: tiny_models.plain(path) for path in (TEACHER, OTHER)}
    assert len(batch) == 16
    for index in range(16):
        row, teacher = batch[index], teachers[OTHER if index // 4 == 1 else TEACHER]
        expected = log_probs(teacher, row, 1.0).gather(1, sampled(row))[:, 0]
        torch.testing.assert_close(row.flat("teacher_logp")[row.flat("loss_mask")], expected)


def test_a_student_s_adapter_does_not_bind_the_teacher(app, task):
    own = [f"teacher.path={TEACHER}", "model.lora_rank=2", "teacher.offload_model=true"]
    (teacher,) = trainer.load_config(app("distill").Config, None, [*task, *own]).models_of("teacher")
    assert not teacher.has_adapter


def test_the_shipped_config_is_valid(app):
    file = Path(__file__).parent.parent / "configs/distill/arithmetic.yaml"
    assert Path(trainer.load_config(app("distill").Config, file).data.train).exists()


@pytest.mark.parametrize(("student", "teacher"), [(56, 64), (64, 56)])
def test_tables_that_are_padded_to_other_sizes_work(distill, batches, student, teacher):
    paths = (
        f"model.path={resized(tiny_models.folder(spread=0.02), student)}",
        f"teacher.path={resized(TEACHER, teacher)}",
    )
    lines = distill(*paths, "distill.top_k=40", "actor.minibatch=2", "rollout.max_staleness=1")
    assert all(line["actor/grad_norm"] > 0 and not line["actor/skipped_updates"] for line in lines)
    assert (batches[0].flat("tokens").max() >= teacher) == (student > teacher)
    assert batches[0].flat("teacher_topk_logp").isneginf().any() == (teacher > student)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["teacher.path=renamed"],
            r"teacher.path: .* another vocabulary .* '<end>' is missing in the teacher and 2",
        ),
        (["teacher.by_source.a=./nowhere"], "teacher.by_source.a: cannot load"),
        (["teacher.path=short"], "teacher.path: .* reads 10 tokens"),
        (["teacher.path=null"], "teacher.path: name a teacher"),
        (["teacher.path=null", f"teacher.by_source.a={OTHER}"], "row 2: the data source 'b' has no teacher"),
        (
            [f"teacher.by_source.c={OTHER}"],
            "teacher.by_source.c: no row has this data source. There are a, b",
        ),
        ([f"teacher.by_source.{name}={OTHER}" for name in "ab"], "teacher.path: this has no effect"),
        ([f"teacher.path={OTHER}", "teacher.backend=megatron"], "teacher.backend: .* is gpt2"),
        (["distill.top_k=52"], "distill.top_k: .* has only 51 tokens"),
        (["distill.divergence=jsd"], "distill.divergence: this has no effect without distill.top_k"),
        (["distill.coef=2"], "distill.coef: this has no effect without a reward"),
        (["algorithm.loss=gspo"], "algorithm.loss: this has no effect without a reward"),
        ([REWARD, "algorithm.advantage=gae"], "needs a critic, and `treadle distill` has none"),
        ([REWARD, "algorithm.kl_coef=0.1"], "needs a reference, and `treadle distill` has none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_before_any_weights_load(distill, monkeypatch, overrides, message):
    with_sources("a", "b")
    for file in shutil.copytree(TEACHER, Path("renamed")).glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<end>", "<stop>"))
    short = shutil.copytree(TEACHER, "short")
    transformers.AutoConfig.from_pretrained(short, max_position_embeddings=10).save_pretrained(short)
    monkeypatch.setattr(Engine, "__init__", lambda *_, **__: pytest.fail("weights load"))
    with pytest.raises(UserError, match=message):
        distill(*overrides)
