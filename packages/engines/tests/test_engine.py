import json
import math
import random
import shutil
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from treadle.engines import Engine, EngineOptions, ModelOptions, TrainOptions, models, network
from treadle.protocol import DataProto, Loss, UserError

CPU = torch.device("cpu")


def make_engine(family="llama", options=None, *, dtype="float32", path=None, **arguments):
    model = ModelOptions(path=path or tiny_models.folder(family), dtype=dtype)
    return Engine(model, options or TrainOptions(grad_clip=None), device=CPU, **arguments)


def make_batch(seed=0):
    """Interleaved groups under one system prompt, with repeats, holes in the mask, and pad ids as text."""
    generator = random.Random(seed)

    def text(length):
        return [generator.randrange(len(tiny_models.VOCABULARY)) for _ in range(length)]

    system = [*text(3), tiny_models.PAD]
    prompts = [system + text(5), system + text(2), text(1)]
    tokens, masks = [], []
    for row, length in enumerate([1, 9, 4, 7, 2, 12, 3]):
        prompt = prompts[row % 3]
        tokens.append(prompt + text(length))
        masks.append([False] * len(prompt) + [row != 5 or i not in (3, 4, 11) for i in range(length)])
    tokens += [tokens[1], tokens[1][:-3], text(5)]
    masks += [masks[1], masks[1][:-3], [False] * 5]
    weights = [[generator.gauss(0, 1) if kept else math.nan for kept in mask] for mask in masks]
    return DataProto.from_lists({"tokens": tokens, "loss_mask": masks, "weight": weights})


def plain_outputs(model, batch, temperature=1.0):
    """Flat log-probs and entropies from one padded pass, zero outside the mask."""
    rows = list(batch["tokens"].unbind())
    tokens = pad_sequence(rows, batch_first=True)
    present = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    logits = model(input_ids=tokens, attention_mask=present).logits[:, :-1] / temperature
    policy = torch.distributions.Categorical(logits=logits)
    padded = (policy.log_prob(tokens[:, 1:]), policy.entropy())
    return [torch.nn.functional.pad(x, (1, 0))[present.bool()] * batch.flat("loss_mask") for x in padded]


def weighted(given):
    return ((given["logp"] + 0.3 * given["entropy"]) * given["weight"]).sum(), {"entropy": given["entropy"]}


WEIGHTED = Loss(weighted, ("logp", "entropy"), ("weight",))


def gradients(engine, batch, loss=WEIGHTED):
    """After one step from zero, Adam's first moment is a tenth of the gradient."""
    metrics = engine.update(batch, loss)
    return {name: 10 * state["exp_avg"] for name, state in engine.backend.optimizer.state().items()}, metrics


def sent(engine):
    class Keep:
        def send(self, tensors):
            self.tensors = {name: tensor.clone() for name, tensor in tensors}

    weights = engine.manifest(Keep())
    engine.send(weights)
    assert list(weights.shapes.items()) == [(n, t.shape) for n, t in weights.transport.tensors.items()]
    return weights.transport.tensors


def assert_matches_plain_transformers(engine, path):
    batch, model = make_batch(), tiny_models.plain(path)
    logp, entropy = plain_outputs(model, batch, temperature=0.7)
    loss = ((logp + 0.3 * entropy) * batch.flat("weight").nan_to_num()).sum()
    loss.backward()

    outputs = engine.infer(batch, ["logp", "entropy"])
    torch.testing.assert_close(outputs.flat("logp"), logp.detach(), rtol=1e-5, atol=2e-5)
    torch.testing.assert_close(outputs.flat("entropy"), entropy.detach(), rtol=1e-5, atol=2e-5)
    ours, metrics = gradients(engine, batch)
    expected = {name: parameter.grad for name, parameter in model.named_parameters(prefix="model")}
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=2e-4)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-3)
    assert metrics["entropy"] == pytest.approx(entropy[batch.flat("loss_mask")].mean().item(), abs=1e-4)


@pytest.mark.parametrize("budget", [1, 24, None])
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_outputs_and_gradients_equal_plain_transformers_for_any_micro_batch_size(family, budget):
    engine = make_engine(family, TrainOptions(grad_clip=None, micro_batch_tokens=budget), temperature=0.7)
    assert engine.backend.packs == (family in tiny_models.PACKED)
    assert engine.backend.network.head(1.0).weight is not None
    assert_matches_plain_transformers(engine, tiny_models.folder(family))


def test_a_model_with_an_unusual_output_layer_trains_on_its_own_logits(monkeypatch):
    monkeypatch.setattr(network, "_scale_and_cap", lambda _: 1 / 0)
    engine = make_engine("gemma2", temperature=0.7)
    assert engine.backend.network.head(1.0).weight is None
    assert_matches_plain_transformers(engine, tiny_models.folder("gemma2"))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_5_text"])
def test_values_and_their_gradients_equal_a_linear_layer_on_the_state_before_each_token(family):
    batch, engine = make_batch(), make_engine(family, head="value")
    layer = torch.nn.Linear(32, 1)
    engine.backend.network.value_head.load_state_dict(layer.state_dict())
    body = tiny_models.plain(tiny_models.folder(family)).base_model
    rows = [layer(body(row[None]).last_hidden_state)[0, :, 0].roll(1) for row in batch["tokens"].unbind()]
    values = torch.cat(rows) * batch.flat("loss_mask")
    (values * batch.flat("weight").nan_to_num()).sum().backward()

    torch.testing.assert_close(engine.infer(batch, ["value"]).flat("value"), values.detach())
    ours, _ = gradients(
        engine, batch, Loss(lambda x: ((x["value"] * x["weight"]).sum(), {}), ("value",), ("weight",))
    )
    parameters = [*body.named_parameters(prefix="model.model"), *layer.named_parameters(prefix="value_head")]
    torch.testing.assert_close(ours, {name: p.grad for name, p in parameters}, rtol=1e-4, atol=1e-4)


def test_a_shared_prompt_is_computed_once():
    engine, seen = make_engine(), []
    embedding = engine.backend.network.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    rows = [[5] * 20 + [first, 7, 8] for first in range(10, 18)]
    engine.infer(
        DataProto.from_lists({"tokens": rows, "loss_mask": [[False] * 20 + [True] * 3] * 8}), ["logp"]
    )
    assert seen == [20 + 8 * 2]


def paired(given):
    """It is not linear in a pair's rows, and tells them apart."""
    assert given["row"].view(-1, 2).tolist() == [[row, row + 1] for row in given["row"][::2].tolist()]
    assert not (given["row"][::2] % 2).any()
    sums = given["logp"].sum(1)
    return (0.1 * sums[::2] - 0.2 * sums[1::2]).square().sum(), {"logp": given["logp"]}


PAIRED = Loss(paired, ("logp",), ("row",), unit=2)


def pair_batch():
    """Pairs with one prompt or two, with a row that begins the other, and with one or no row to learn."""
    batch = make_batch()[[0, 3, 4, 1, 5, 2, 6, 5, 7, 8, 9, 2, 9, 9, 3, 9]]
    batch["row"] = torch.arange(len(batch))
    return batch


def plain_pair_results(path):
    batch, model = pair_batch(), tiny_models.plain(path)
    batch.set_flat("logp", plain_outputs(model, batch, temperature=0.7)[0])
    loss, _ = paired(batch.as_padded())
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters(prefix="model")}


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_loss_sees_its_units_whole_for_any_micro_batch_or_chunk_size(family, monkeypatch):
    loss, expected = plain_pair_results(tiny_models.folder(family))
    for budget, chunk in [(1, 1000), (45, 1000), (None, 20), (None, 3)]:
        monkeypatch.setattr("treadle.kernels.head.chunk.MAX_CHUNK_TOKENS", chunk)
        engine = make_engine(family, TrainOptions(grad_clip=None, micro_batch_tokens=budget), temperature=0.7)
        ours, metrics = gradients(engine, pair_batch(), PAIRED)
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=5e-4)
        assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    with pytest.raises(ValueError, match="2 rows at a time, and the batch has 3"):
        engine.update(pair_batch()[:3], PAIRED)


def test_a_pair_s_prompt_is_computed_once_under_any_budget():
    engine, seen = make_engine(options=TrainOptions(micro_batch_tokens=1)), []
    embedding = engine.backend.network.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    rows = [[5 + row // 2] * 20 + [20 - row, 7, 8] for row in range(4)]
    fields = {"tokens": rows, "loss_mask": [[False] * 20 + [True] * 3] * 4}
    engine.update(DataProto.from_lists(fields, {"row": range(4)}), PAIRED)
    assert seen == [20 + 2 * 2] * 2


@pytest.mark.parametrize("loss", [WEIGHTED, PAIRED])
def test_evaluate_reports_what_update_does_and_changes_nothing(loss):
    engine, frozen = make_engine(), make_engine(options=EngineOptions(micro_batch_tokens=20))
    found = engine.evaluate(pair_batch(), loss)
    assert frozen.evaluate(pair_batch(), loss) == pytest.approx(found, rel=1e-5)
    ours, metrics = gradients(engine, pair_batch(), loss)
    assert len(found) == 2
    assert found.items() < metrics.items()
    torch.testing.assert_close(ours, gradients(make_engine(), pair_batch(), loss)[0], rtol=0, atol=0)


def matching(given):
    return (given["topk_logp"] * given["target"].exp()).sum() + 0.5 * given["logp"].sum(), {}


MATCHING = Loss(matching, ("logp", "topk_logp"), ("topk_ids", "target"))


def imitate(teacher, student):
    """The teacher's top 3, after a step of the student towards them."""
    batch = make_batch()
    top = teacher.infer(batch, [], top_k=3)
    batch.set_flat("topk_ids", top.flat("topk_ids"))
    batch.set_flat("target", top.flat("topk_logp"))
    student.update(batch, MATCHING)
    return top.flat("topk_logp"), top.flat("topk_ids").long()


def plain_imitation(teacher_path, student_path):
    """What `imitate` gives, and the student's gradient."""
    batch, student = make_batch(), tiny_models.plain(student_path)
    taught, own = (
        torch.cat(
            [model(row[None]).logits[0].roll(1, 0) / 0.7 for row in batch["tokens"].unbind()]
        ).log_softmax(1)
        for model in (tiny_models.plain(teacher_path).requires_grad_(False), student)
    )
    (logp, ids), mask = taught.topk(3), batch.flat("loss_mask")
    given = {
        "logp": own.gather(1, batch.flat("tokens")[:, None]),
        "topk_logp": own.gather(1, ids),
        "target": logp,
    }
    matching({name: values[mask] for name, values in given.items()})[0].backward()
    found = {name: parameter.grad for name, parameter in student.named_parameters(prefix="model")}
    return (logp * mask[:, None], ids * mask[:, None]), found


def test_a_student_reads_its_log_probs_at_a_teacher_s_likeliest_ids():
    top, expected = plain_imitation(tiny_models.folder("gemma2"), tiny_models.folder())
    teacher = make_engine("gemma2", EngineOptions(micro_batch_tokens=20), temperature=0.7)
    student = make_engine(temperature=0.7)
    torch.testing.assert_close(imitate(teacher, student), top)
    ours = {name: 10 * state["exp_avg"] for name, state in student.backend.optimizer.state().items()}
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=2e-4)
    with pytest.raises(ValueError, match="topk_logp needs"):
        teacher.infer(make_batch(), ["topk_logp"])


def test_steps_equal_adamw_with_weight_decay_and_clipping():
    engine = make_engine(options=TrainOptions(lr=1e-2, weight_decay=0.3, grad_clip=0.5, betas=(0.8, 0.9)))
    model = tiny_models.plain(tiny_models.folder())
    adamw = torch.optim.AdamW(model.parameters(), 1e-2, (0.8, 0.9), weight_decay=0.3)
    for seed in range(3):
        batch = make_batch(seed)
        logp, entropy = plain_outputs(model, batch)
        adamw.zero_grad()
        ((logp + 0.3 * entropy) * batch.flat("weight").nan_to_num()).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        adamw.step()
        assert engine.update(batch, WEIGHTED)["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    torch.testing.assert_close(engine.backend.weights(), dict(model.named_parameters()), rtol=0, atol=3e-4)


def test_small_updates_add_up_under_bfloat16():
    engine = make_engine(options=TrainOptions(lr=1e-6), dtype="bfloat16")
    master = engine.backend.optimizer.masters["model.model.norm.weight"]
    exact = tiny_models.plain(tiny_models.folder()).model.norm.weight.detach()
    assert torch.equal(master, exact)
    for _ in range(100):
        engine.update(make_batch()[:2], WEIGHTED)
    assert engine.backend.weights()["model.norm.weight"].dtype == torch.bfloat16
    assert (master - exact).abs().median() == pytest.approx(1e-4, rel=0.1)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_bfloat16_is_close_to_float32(family):
    batch = make_batch()
    exact, _ = gradients(make_engine(family), batch)
    engine = make_engine(family, dtype="bfloat16")
    assert engine.backend.packs == (family in tiny_models.PACKED)
    rounded, _ = gradients(engine, batch)
    vectors = [torch.cat([part.flatten() for part in found.values()]) for found in (exact, rounded)]
    assert torch.cosine_similarity(*vectors, dim=0) > 0.98


def test_a_gradient_that_is_not_finite_is_skipped_and_forgotten():
    engine, broken = make_engine(), make_batch()
    before = {name: value.clone() for name, value in engine.backend.weights().items()}
    broken.set_flat("weight", broken.flat("weight") * math.inf)
    assert engine.update(broken, WEIGHTED)["skipped_updates"] == 1
    torch.testing.assert_close(engine.backend.weights(), before, rtol=0, atol=0)
    torch.testing.assert_close(gradients(engine, make_batch()), gradients(make_engine(), make_batch()))


@pytest.mark.parametrize("rows", [slice(0, 0), slice(9, 10)])
def test_a_batch_without_loss_tokens_has_zero_gradient(rows):
    ours, metrics = gradients(make_engine(), make_batch()[rows])
    assert metrics["grad_norm"] == 0
    assert not any(gradient.any() for gradient in ours.values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_loaded_engine_goes_on_as_the_saved_one_does(family, dtype, tmp_path):
    first, second = (make_engine(family, TrainOptions(lr=1e-2), dtype=dtype) for _ in range(2))
    first.update(make_batch(0), WEIGHTED)
    first.save(tmp_path)
    second.load(tmp_path)
    assert first.update(make_batch(1), WEIGHTED) == second.update(make_batch(1), WEIGHTED)
    torch.testing.assert_close(
        second.backend.optimizer.masters, first.backend.optimizer.masters, rtol=0, atol=0
    )


def test_one_rank_saves_to_a_url_in_the_background_while_it_trains():
    first, second = (make_engine(options=TrainOptions(lr=1e-2)) for _ in range(2))
    first.update(make_batch(0), WEIGHTED)
    written = first.save_in_background("memory://runs/one")
    expected = first.update(make_batch(1), WEIGHTED)
    written.result()
    second.load("memory://runs/one")
    assert second.update(make_batch(1), WEIGHTED) == expected
    with pytest.raises(OSError, match="cannot save unheard-of://"):
        first.save("unheard-of://runs/one")


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "gpt2"])
def test_the_export_holds_the_masters_and_keeps_its_ties(family, tmp_path):
    engine = make_engine(family, TrainOptions(lr=1e-2), dtype="bfloat16")
    engine.update(make_batch(), WEIGHTED)
    engine.export(tmp_path)
    model = tiny_models.plain(tmp_path)
    exported = dict(model.named_parameters(prefix="model"))
    torch.testing.assert_close(exported, engine.backend.optimizer.masters, rtol=0, atol=0)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (family in ("llama", "gpt2"))
    assert math.isfinite(engine.update(make_batch(), WEIGHTED)["grad_norm"])


def test_a_model_that_would_rescale_its_weights_is_exported_as_it_came(tmp_path):
    make_engine("rwkv").export(tmp_path)
    torch.testing.assert_close(
        *(tiny_models.plain(at).state_dict() for at in (tmp_path, tiny_models.folder("rwkv")))
    )


def test_a_generation_config_that_transformers_would_not_save_is_exported_as_it_is(tmp_path):
    source = shutil.copytree(tiny_models.folder(), tmp_path / "source")
    (source / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": [1, 2]}')
    make_engine(path=str(source)).export(tmp_path / "out")
    assert json.loads(Path(tmp_path / "out/generation_config.json").read_text())["temperature"] == 0.6


def test_a_sampler_s_copy_is_probed_unless_an_engine_has_the_same_model(monkeypatch, tmp_path):
    path, probed, is_causal = tiny_models.save(tmp_path), [], models.loading.is_causal
    engine = make_engine(path=path)
    monkeypatch.setattr(models.loading, "is_causal", lambda model: probed.append(model) or is_causal(model))
    copy = models.load_model(ModelOptions(path=path, dtype="float32"), CPU)
    assert not probed
    inputs = models.single_row(engine.backend.network.model, models.probe_tokens(copy, 5))
    assert models.packs(copy)
    torch.testing.assert_close(copy(**inputs).logits, engine.backend.network.model(**inputs).logits)
    tiny_models.save(tmp_path, "qwen3")
    assert [models.load_model(ModelOptions(path=path, dtype="float32"), CPU)] == probed


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loaded_model_outlives_a_change_to_its_file(dtype, tmp_path):
    model = models.load_model(ModelOptions(path=tiny_models.save(tmp_path), dtype=dtype), CPU)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    torch.testing.assert_close(model.state_dict(), before)


def test_misuse_is_refused():
    frozen = make_engine(options=EngineOptions())
    with pytest.raises(ValueError, match="no optimizer"):
        frozen.update(make_batch(), WEIGHTED)
    with pytest.raises(ValueError, match="value"):
        frozen.infer(make_batch(), ["value"])
    with pytest.raises(ValueError, match="first token"):
        frozen.infer(DataProto.from_lists({"tokens": [[4, 5]], "loss_mask": [[True, True]]}), ["logp"])


def test_overrides_change_the_model_and_bad_ones_are_named():
    def load(**overrides):
        return Engine(ModelOptions(path=tiny_models.folder(), overrides=overrides), device=CPU)

    changed = load(rope_parameters={"rope_theta": 5.0}).infer(make_batch(), ["logp"]).flat("logp")
    assert (changed - load().infer(make_batch(), ["logp"]).flat("logp")).abs().max() > 0.1
    with pytest.raises(UserError, match=r"model\.overrides\.rope_theeta"):
        load(rope_theeta=5.0)
    with pytest.raises(UserError, match="lacks 9 of its weights"):
        load(num_hidden_layers=3)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    assert models.context_length(load(rope_scaling=yarn).backend.network.model.config) == 1024
    with pytest.raises(UserError, match=r"model\.overrides: KeyError"):
        load(hidden_act="sliu")
    with pytest.raises(UserError, match="shape"):
        load(intermediate_size=8)


def test_code_that_comes_with_a_model_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    source = shutil.copytree(tiny_models.folder(), tmp_path / "source")
    (source / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    config = json.loads((source / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (source / "config.json").write_text(json.dumps(config))

    with pytest.raises(UserError, match=r"model\.trust_remote_code"):
        make_engine(path=str(source))
    assert not (tmp_path / "ran").exists()
    trusted = ModelOptions(path=str(source), dtype="float32", trust_remote_code=True)
    engine = Engine(trusted, TrainOptions(grad_clip=None), temperature=0.7, device=CPU)
    assert_matches_plain_transformers(engine, tiny_models.folder())


def test_schedules_equal_transformers_after_warm_up():
    for schedule in ("linear", "cosine", "constant"):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
        name = schedule.replace("constant", "constant_with_warmup")
        theirs = transformers.get_scheduler(name, optimizer, 4, 20).lr_lambdas[0]
        ours = [
            TrainOptions(lr=2.0, schedule=schedule, warmup_steps=4).lr_at(step, 20) for step in range(1, 21)
        ]
        assert ours == pytest.approx([0.5, 1, 1.5, 2] + [2 * theirs(step) for step in range(4, 20)])
    assert TrainOptions(lr=2.0, schedule="linear", min_lr_ratio=0.5).lr_at(6, 10) == 1.5
    by_share = TrainOptions(lr=2.0, schedule="linear", warmup_ratio=0.25)
    assert [by_share.lr_at(step, 10) for step in range(1, 5)] == [1, 2, 2, 1.75]
