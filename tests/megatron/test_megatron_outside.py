"""What is done for Megatron in a process that never imports it."""

import dataclasses
import re

import pytest
import tiny_models
import tiny_vision
import torch
from safetensors.torch import load_file
from test_engine import WEIGHTED, make_batch
from test_megatron_engine import CLOSE, CP, EP, ETP, PP, TP, gradients, make, pool, share  # noqa: F401
from with_megatron import NEEDS_MEGATRON

from treadle.engines import ModelOptions
from treadle.engines.conversion import convert_checkpoint
from treadle.engines.megatron import keys
from treadle.protocol import Loss, UserError

pytestmark = NEEDS_MEGATRON


def step_save_and_export(_, path, layout, model, folder):
    engine = make(path, layout, dtype="bfloat16", model=model)
    engine.update(share(engine, make_batch()), WEIGHTED)
    engine.save(folder / "saved")
    engine.export(folder / "own")


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "model"),
    [
        ("llama", 4, TP | PP, {}),
        ("qwen2", 4, TP | CP, {}),
        ("qwen3_moe", 4, EP | ETP | TP, {}),
        ("qwen3_vl_moe", 4, PP | EP, {"freeze_vision": True}),
        ("qwen3_moe", 3, {"backend": "fsdp"}, {}),
        ("llama", 3, {"backend": "fsdp"}, {"lora_rank": 2, "lora_export": "merged"}),
    ],
    ids=str,
)
def test_one_process_makes_of_any_layout_s_checkpoint_what_its_ranks_export(
    pool,  # noqa: F811
    tmp_path,
    family,
    ranks,
    layout,
    model,
):
    path = (tiny_vision if family in tiny_vision.FAMILIES else tiny_models).folder(family)
    pool.run(ranks, step_save_and_export, path, layout, model, tmp_path)
    options = ModelOptions(path=path, dtype="bfloat16", **model)
    convert_checkpoint(str(tmp_path / "saved"), options, tmp_path / "out")
    ours, own = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "own"))
    torch.testing.assert_close(ours, own, rtol=0, atol=0)


RANKED = Loss(lambda x: (x["score"].square().sum(), {}), ("score",))


def score_save_and_export(_, path, layout, folder):
    engine = make(path, layout, head="score")
    metrics = engine.update(make_batch() if layout is None else share(engine, make_batch()), RANKED)
    engine.save(folder / "saved")
    engine.export(folder / "own")
    return metrics


@pytest.mark.parametrize(("family", "layout"), [("llama", TP | PP), ("qwen3_moe", CP | EP)], ids=str)
def test_a_reward_model_trains_as_on_fsdp_and_its_checkpoint_is_exported(pool, tmp_path, family, layout):  # noqa: F811
    path = tiny_models.folder(family)
    metrics = pool.run(4, score_save_and_export, path, layout, tmp_path)
    assert metrics == [pytest.approx(score_save_and_export(0, path, None, tmp_path / "fsdp"), rel=1e-4)] * 4
    torch.testing.assert_close(gradients(tmp_path / "saved"), gradients(tmp_path / "fsdp/saved"), **CLOSE)
    convert_checkpoint(str(tmp_path / "saved"), ModelOptions(path=path), tmp_path / "out", classifier=True)
    ours, own = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "own"))
    torch.testing.assert_close(ours, own, rtol=0, atol=0)


def fields(_):
    from megatron.core.transformer import TransformerConfig

    return {field.name for field in dataclasses.fields(TransformerConfig)}


def test_the_options_read_from_megatron_s_source_are_those_of_its_class(pool):  # noqa: F811
    assert pool.run(1, fields) == [set(keys._declared())]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("moe_permute_fusoin", "no such option. Did you mean moe_permute_fusion?"),
        ("num_layers", "this follows from"),
        ("layernorm_zero_centered_gamma", "cannot train with this"),
    ],
)
def test_a_bad_key_is_refused_before_any_process_starts(train, monkeypatch, key, message):
    monkeypatch.setattr("subprocess.Popen.__init__", lambda *_, **__: pytest.fail("a process started"))
    with pytest.raises(UserError, match=f"actor.megatron.{key}: .*{re.escape(message)}"):
        train("actor.backend=megatron", "cluster.kind=ray", f"actor.megatron.{key}=true")
