"""Adapters, against peft on plain transformers."""

import pytest
import tiny_models
import torch
from test_engine import CPU, WEIGHTED, gradients, make_batch, plain_outputs

from treadle.engines import Engine, EngineOptions, ModelOptions, TrainOptions, models
from treadle.protocol import Loss, UserError

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

CLOSE = {"rtol": 1e-4, "atol": 2e-4}
TIED_HEAD = ("v_proj", "lm_head")


def make_engine(family="llama", options=None, head="logp", **model):
    model = ModelOptions(**{"path": tiny_models.folder(family), "dtype": "float32"} | model)
    return Engine(model, options or TrainOptions(grad_clip=None, lr=0.01), head=head, device=CPU)


def logp_of(engine):
    return engine.infer(make_batch(), ["logp"]).flat("logp")


def plain_logp(model):
    return plain_outputs(model, make_batch())[0].detach()


def peft_gradients(family, adapter):
    model, batch = tiny_models.with_adapter(family, adapter), make_batch()
    logp, entropy = plain_outputs(model, batch)
    ((logp + 0.3 * entropy) * batch.flat("weight").nan_to_num()).sum().backward()
    return {name: p.grad for name, p in model.base_model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("form", ["adapter", "merged"])
@pytest.mark.parametrize(
    ("family", "targets"), [("llama", TIED_HEAD), ("qwen2", "all-linear"), ("gpt2", "all-linear")], ids=str
)
def test_an_adapter_trains_as_in_peft_and_its_export_reloads(family, targets, form, tmp_path):
    start = tiny_models.adapter(family, targets)
    engine = make_engine(family, lora_adapter=start, lora_export=form)
    torch.testing.assert_close(gradients(engine, make_batch())[0], peft_gradients(family, start), **CLOSE)
    engine.export(tmp_path)
    assert (tmp_path / "adapter_config.json").exists() == (form == "adapter")
    torch.testing.assert_close(plain_logp(tiny_models.plain(tmp_path)), logp_of(engine), **CLOSE)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text", "phimoe"])
def test_a_new_adapter_starts_at_the_base_and_peft_reads_it(family, tmp_path):
    engine = make_engine(family, lora_rank=2, lora_alpha=6)
    base = plain_logp(tiny_models.plain(tiny_models.folder(family)))
    torch.testing.assert_close(logp_of(engine), base, **CLOSE)
    engine.update(make_batch(), WEIGHTED)
    engine.export(tmp_path)
    assert (logp_of(engine) - base).abs().max() > 0.05
    torch.testing.assert_close(
        plain_logp(tiny_models.with_adapter(family, tmp_path)), logp_of(engine), **CLOSE
    )


def test_roles_share_one_base_and_the_reference_keeps_the_starting_adapter(tmp_path):
    start = tiny_models.adapter()
    actor, critic = make_engine(lora_adapter=start), make_engine(head="value", lora_adapter=start)
    reference = make_engine(options=EngineOptions(), lora_adapter=start)
    bases = [
        [p.data_ptr() for name, p in engine.backend.network.model.named_parameters() if "lora_" not in name]
        for engine in (actor, critic, reference)
    ]
    assert bases[0] == bases[1] == bases[2]
    for _ in range(2):
        actor.update(make_batch(), WEIGHTED)
        critic.update(make_batch(), Loss(lambda x: ((x["value"] - 1).square().sum(), {}), ("value",)))
    actor.save(tmp_path)
    resumed = make_engine(lora_adapter=start)
    resumed.load(tmp_path)
    assert logp_of(resumed).equal(logp_of(actor))
    torch.testing.assert_close(
        logp_of(reference), plain_logp(tiny_models.with_adapter("llama", start)), **CLOSE
    )
    reference.load(tmp_path, optimizer=False)
    assert logp_of(reference).equal(logp_of(actor))


def test_an_adapter_brings_the_chat_template_that_it_was_saved_with(tmp_path):
    options = ModelOptions(path=tiny_models.folder(), lora_adapter=str(tmp_path))
    tokenizer = models.load_tokenizer(options)
    assert tokenizer.chat_template == tiny_models.CHAT_TEMPLATE
    tokenizer.chat_template = "{{ messages[0].content }}="
    tokenizer.save_pretrained(tmp_path)
    assert models.load_tokenizer(options).chat_template == tokenizer.chat_template


def test_the_backward_pass_repeats_no_product_with_the_base():
    engine, finished = make_engine(lora_rank=2), []
    layer = engine.backend.network.model.model.layers[0].mlp.down_proj.base_layer
    layer.register_forward_hook(lambda *_: finished.append(1))
    engine.update(make_batch(), WEIGHTED)
    assert len(finished) == 1


def test_small_updates_of_an_adapter_accumulate_in_bfloat16():
    engine = make_engine(options=TrainOptions(lr=1e-6), lora_adapter=tiny_models.adapter(), dtype="bfloat16")
    assert {p.dtype for p in engine.backend.network.parameters()} == {torch.bfloat16}
    engine.update(make_batch(), WEIGHTED)
    start = dict(tiny_models.with_adapter("llama", tiny_models.adapter()).base_model.named_parameters())
    for name, master in engine.backend.optimizer.masters.items():
        assert (master - start[name]).abs().max().item() == pytest.approx(1e-6, rel=0.1)


def test_a_base_in_four_bits_trains_and_merges(tmp_path):
    engine = make_engine("qwen2", lora_rank=2, quantize="nf4", lora_export="merged")
    layer = engine.backend.network.model.model.layers[0].mlp.up_proj.base_layer
    assert layer.weight.nbytes == 32 * 48 // 2
    before, exact = logp_of(engine), plain_logp(tiny_models.plain(tiny_models.folder("qwen2")))
    assert 0 < (before - exact).norm() < 0.1 * exact.norm()
    losses = [engine.update(make_batch(), WEIGHTED)["loss"] for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]
    engine.export(tmp_path)
    torch.testing.assert_close(plain_logp(tiny_models.plain(tmp_path)), logp_of(engine), **CLOSE)


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"lora_targets: the model has no linear layer 'qkv'.*q_proj"):
        make_engine(lora_rank=2, lora_targets=("q_proj", "qkv"))
    with pytest.raises(UserError, match=r"lora_adapter: it is not for this model"):
        make_engine("qwen3", lora_adapter=tiny_models.adapter())
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "use_dora": true}')
    with pytest.raises(UserError, match="sets use_dora"):
        make_engine(lora_adapter=str(tmp_path))


@torch.no_grad()
def test_an_adapter_on_a_float32_layer_of_a_bfloat16_model_computes_as_peft_does():
    options = ModelOptions(path=tiny_models.folder(), dtype="bfloat16", lora_rank=2)
    layer = models.load_model(options, CPU).model.layers[0].mlp.up_proj
    layer.base_layer.float()
    layer.lora_B["default"].weight.normal_()
    x = torch.randn(3, layer.in_features)
    torch.testing.assert_close(layer(x), type(layer).forward(layer, x), rtol=0.02, atol=0.02)
