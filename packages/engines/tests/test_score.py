import pytest
import tiny_models
import torch
import transformers
from test_engine import CPU, make_batch

from treadle.engines import Engine, EngineOptions, ModelOptions, TrainOptions
from treadle.protocol import DataProto, UserError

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


def scorer(path, options=None):
    return Engine(ModelOptions(path=str(path), dtype="float32"), options, head="score", device=CPU)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_scores_equal_transformers_logits_for_each_row_alone(name, tmp_path):
    expected = plain_scores(save_classifier(tmp_path, name), texts())
    for budget in (30, None):
        engine = scorer(tmp_path, EngineOptions(micro_batch_tokens=budget))
        torch.testing.assert_close(engine.infer(texts(), ["score"])["score"], expected)
    assert engine.backend.network.takes_padding == (name != "sees padding")
    assert engine.infer(texts()[:0], ["score"])["score"].shape == (0, expected.shape[1])


def test_what_cannot_be_scored_is_refused(tmp_path):
    save_classifier(tmp_path, "distilbert")
    for length in (0, 65):
        with pytest.raises(UserError, match=f"row 1 has {length} tokens; the model scores 1 to 64"):
            scorer(tmp_path).infer(DataProto.from_lists({"tokens": [[5], [5] * length]}), ["score"])
    with pytest.raises(ValueError, match="only infers"):
        scorer(tmp_path, TrainOptions())
    with pytest.raises(UserError, match=r"lacks 1 of its weights, such as score\.weight"):
        scorer(tiny_models.folder())
