import json
import shutil

import pytest
import tiny_models
import torch
import transformers
from test_engine import CPU, gradients, make_batch, pair_batch

from treadle.engines import Engine, EngineOptions, ModelOptions, TrainOptions, models
from treadle.protocol import DataProto, Loss, UserError

LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
CLASSIFIERS = {
    "llama": ("llama", LLAMA | {"num_labels": 1, "pad_token_id": tiny_models.PAD}),
    "no pad id": ("llama", LLAMA | {"num_labels": 2, "pad_token_id": None}),
    "soft cap": ("gemma2", LLAMA | {"head_dim": 8, "attn_logit_softcapping": 0.1, "num_labels": 1}),
    "distilbert": ("distilbert", {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "num_labels": 3}),
    "sees padding": ("fnet", {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}),
}


def save_classifier(path, name):
    family, sizes = CLASSIFIERS[name]
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tiny_models.VOCABULARY), max_position_embeddings=64, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(path)
    return model.eval()


def texts():
    """One row ends in the pad id."""
    rows = [row.tolist() for row in make_batch()["tokens"].unbind()]
    return DataProto.from_lists({"tokens": [*rows, [7, 8, 9, 10, tiny_models.PAD], [5]]})


def plain_scores(model, batch):
    return torch.cat([model(input_ids=row[None]).logits for row in batch["tokens"].unbind()])


def scorer(path, options=None, dtype="float32", **model):
    return Engine(ModelOptions(path=str(path), dtype=dtype, **model), options, head="score", device=CPU)


def ranked(given):
    margins = (given["score"][::2] - 0.5 * given["score"][1::2]).sum(1)
    return torch.nn.functional.softplus(-margins).sum(), {"margin": margins.sum()}


RANKED = Loss(ranked, ("score",), unit=2)


def pairs():
    """One row ends in the pad id."""
    batch = pair_batch().select("tokens", "loss_mask")
    batch.flat("tokens")[batch.offsets[2] - 1] = tiny_models.PAD
    return batch


def plain_classifier(path):
    auto = transformers.AutoModelForSequenceClassification
    return auto.from_pretrained(path, dtype="float32", attn_implementation="eager")


def plain_ranking(path):
    """The scores of `pairs`, and the gradient of `RANKED`."""
    model = plain_classifier(path)
    scores = plain_scores(model, pairs())
    ranked({"score": scores})[0].backward()
    return scores.detach(), {name: p.grad for name, p in model.named_parameters(prefix="model")}


def starting_point(path, name):
    """A language model, an encoder without a classifier's head, or a classifier."""
    if name in tiny_models.FAMILIES:
        return tiny_models.folder(name)
    if name == "encoder":
        save_classifier(path, "distilbert").base_model.save_pretrained(path)
        tiny_models.tokenizer().save_pretrained(path)
    else:
        save_classifier(path, name)
    return path


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_scores_equal_transformers_logits_for_each_row_alone(name, tmp_path):
    expected = plain_scores(save_classifier(tmp_path, name), texts())
    for budget in (30, None):
        engine = scorer(tmp_path, EngineOptions(micro_batch_tokens=budget))
        torch.testing.assert_close(engine.infer(texts(), ["score"])["score"], expected)
    assert engine.backend.packs == (name in ("llama", "no pad id", "soft cap"))
    assert engine.backend.network.takes_padding == (name != "sees padding")
    assert engine.infer(texts()[:0], ["score"])["score"].shape == (0, expected.shape[1])


def test_what_cannot_be_scored_is_refused(tmp_path):
    save_classifier(tmp_path, "distilbert")
    for length in (0, 65):
        with pytest.raises(UserError, match=f"row 1 has {length} tokens; the model scores 1 to 64"):
            scorer(tmp_path).infer(DataProto.from_lists({"tokens": [[5], [5] * length]}), ["score"])
    save_classifier(tmp_path, "sees padding")
    with pytest.raises(UserError, match="padding changes this model's scores"):
        scorer(tmp_path, TrainOptions()).update(pairs(), RANKED)
    with pytest.raises(UserError, match="is a mamba model, not a classifier"):
        models.with_score_head(ModelOptions(path=tiny_models.folder("mamba")))
    with pytest.raises(UserError, match=r"lacks 1 of its weights, such as score\.weight"):
        scorer(tiny_models.folder())


@pytest.mark.parametrize(
    "name", ["qwen2", "qwen3_moe", "gpt2", "bloom", "encoder", "distilbert", "no pad id"]
)
def test_a_score_head_trains_as_its_export_does_in_transformers(name, tmp_path):
    path = starting_point(tmp_path / "start", name)
    scorer(path, TrainOptions()).export(tmp_path / "out")
    scores, expected = plain_ranking(tmp_path / "out")
    assert scores.shape[1] == {"distilbert": 3, "no pad id": 2}.get(name, 1)
    for options in ({"micro_batch_tokens": 1}, {"recompute": True}):
        torch.manual_seed(len(str(options)))  # a new head does not depend on it
        engine = scorer(path, TrainOptions(grad_clip=None, **options))
        assert engine.backend.packs == (name not in ("bloom", "encoder", "distilbert"))
        torch.testing.assert_close(engine.infer(pairs(), ["score"])["score"], scores)
        before = engine.evaluate(pairs(), RANKED)
        ours, metrics = gradients(engine, pairs(), RANKED)
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
        assert before["loss"] == pytest.approx(ranked({"score": scores})[0].item(), rel=1e-5)
        assert metrics["loss"] == pytest.approx(before["loss"], rel=1e-5)


def test_a_scored_pair_s_prompt_is_computed_once():
    engine, seen = scorer(tiny_models.folder(), TrainOptions(micro_batch_tokens=1)), []
    embedding = engine.backend.network.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    fields = {
        "tokens": [[5] * 20 + [first, 7, 8] for first in (9, 10)],
        "loss_mask": [[False] * 20 + [True] * 3] * 2,
    }
    engine.update(DataProto.from_lists(fields), RANKED)
    assert seen == [20 + 2 * 3]


@pytest.mark.parametrize("pad", ["<pad>", "<eos>", None])
def test_transformers_gives_the_trained_scores_in_a_batch_for_any_pad_token(pad, tmp_path):
    source, tokenizer = shutil.copytree(tiny_models.folder(), tmp_path / "start"), tiny_models.tokenizer()
    config = json.loads((source / "config.json").read_text()) | {"pad_token_id": None}
    (source / "config.json").write_text(json.dumps(config))
    tokenizer.pad_token = pad
    tokenizer.save_pretrained(source)
    engine = scorer(source, TrainOptions(lr=1e-2))
    engine.update(pairs(), RANKED)
    engine.export(tmp_path / "out")

    words = ["one<eos>", "two<eos>three<eos>", "four<pad>", "five six seven<end>"]
    batch = DataProto.from_lists({"tokens": tokenizer(words)["input_ids"]})
    tokenizer.pad_token = pad or tokenizer.eos_token
    expected = plain_classifier(tmp_path / "out")(
        **tokenizer(words, padding=True, return_tensors="pt")
    ).logits
    for each in (engine, scorer(tmp_path / "out")):
        torch.testing.assert_close(each.infer(batch, ["score"])["score"], expected)


@pytest.mark.parametrize(
    ("name", "dtype", "model"),
    [
        ("llama", "bfloat16", {}),
        ("llama", "bfloat16", {"lora_rank": 2}),
        ("qwen2", "float32", {"lora_adapter": "qwen2"}),
        ("encoder", "float32", {"lora_rank": 2}),
        ("distilbert", "float32", {"overrides": {"num_labels": 1}}),
    ],
    ids=str,
)
def test_a_score_head_learns_resumes_and_is_exported_whole(name, dtype, model, tmp_path):
    model = {"lora_adapter": tiny_models.adapter(name)} if "lora_adapter" in model else model
    path = starting_point(tmp_path / "start", name)
    first, second = (scorer(path, TrainOptions(lr=1e-2), dtype, **model) for _ in range(2))
    masters = first.backend.optimizer.masters
    assert {master.dtype for master in masters.values()} == {torch.float32}
    assert {"model.score.weight", "model.classifier.weight"} & masters.keys()
    before = first.update(pairs(), RANKED)["loss"]
    first.save(tmp_path / "saved")
    assert second.evaluate(pairs(), RANKED)["loss"] == pytest.approx(before)
    second.load(tmp_path / "saved")
    assert first.update(pairs(), RANKED) == second.update(pairs(), RANKED)
    assert first.evaluate(pairs(), RANKED)["loss"] < before
    first.export(tmp_path / "out")
    scores, close = first.infer(pairs(), ["score"])["score"], 0.05 if dtype == "bfloat16" else 1e-5
    assert scores.shape == (16, 1)
    torch.testing.assert_close(scores, plain_ranking(tmp_path / "out")[0], rtol=0, atol=close)
