"""What is decided about a Megatron layout before any process starts. It needs no megatron-core."""

import importlib.metadata
import re
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import tiny_models
import transformers

from treadle.engines import ModelOptions
from treadle.protocol import UserError
from treadle.trainer import load_config

ROOT = Path(__file__).parent.parent

# Of Qwen3-30B-A3B's language model, from its model card and config.
A3B = {
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "moe_intermediate_size": 768,
}


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", "actor.tensor_parallel=3", "actor.tensor_parallel: 3 does not divide the model's 4 heads"),
        ("llama", "actor.tensor_parallel=4", "4 does not divide the model's 2 key heads"),
        ("llama", "actor.tensor_parallel=2 actor.context_parallel=4", "context_parallel: 4 does not divide"),
        ("llama", "actor.pipeline_parallel=3", "pipeline_parallel: 3 does not divide the model's 2 layers"),
        ("llama", "actor.pipeline_parallel=2 actor.stage_layers=[1,2]", "stage_layers: they add up to 3"),
        ("llama", "actor.pipeline_parallel=2 actor.stage_layers=[2,0]", "actor.stage_layers: give each"),
        ("qwen3_moe", "actor.expert_parallel=3", "expert_parallel: 3 does not divide the model's 4 experts"),
        ("qwen3_moe", "actor.expert_tensor_parallel=3", "3 does not divide the model's 16 features"),
        ("llama", "actor.expert_parallel=2", "actor.expert_parallel: the model has no experts"),
        ("llama", "actor.tensor_parallel=2 cluster.workers=3", "tensor_parallel (2) must divide the number"),
        (
            "qwen3_moe",
            "actor.expert_parallel=4 actor.pipeline_parallel=2 cluster.workers=4",
            "actor.expert_parallel (4) times pipeline_parallel (2) must divide the number of ranks (4)",
        ),
        ("gemma2", "", "is gemma2; Megatron runs llama, qwen2, qwen3, qwen3_moe"),
        ("qwen3", "model.overrides.hidden_act=gelu", "has the activation gelu"),
        ("llama", "model.lora_rank=4", "actor.backend: LoRA needs fsdp"),
        ("llama", "actor.shard_size=2", "actor.shard_size: this has no effect without backend=fsdp"),
        ("llama", "actor.backend=fsdp actor.tensor_parallel=2", "no effect without backend=megatron"),
        (
            "llama",
            "actor.backend=fsdp algorithm.advantage=gae critic.backend=megatron critic.tensor_parallel=3",
            "critic.tensor_parallel: 3 does not divide",
        ),
    ],
)
def test_what_megatron_cannot_run_is_refused_before_any_process_starts(
    train, monkeypatch, family, overrides, message
):
    monkeypatch.setattr("subprocess.Popen.__init__", lambda *_, **__: pytest.fail("a process started"))
    before = psutil.Process().children()
    options = [f"model.path={tiny_models.folder(family)}", "actor.backend=megatron", "cluster.kind=ray"]
    with pytest.raises(UserError, match=re.escape(message)):
        train(*options, "cluster.workers=24", *overrides.split())
    assert set(psutil.Process().children()) <= set(before)


def test_without_megatron_core_the_error_names_the_extra(train, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: version(name.replace("megatron", "absent"))
    )
    with pytest.raises(UserError, match=re.escape("treadle[megatron]")):
        train("actor.backend=megatron")


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/megatron/*.yaml")), ids=lambda file: file.stem)
def test_each_full_size_layout_suits_its_model(ppo, file, tmp_path, monkeypatch):
    config = load_config(ppo.Config, file)
    assert config.actor.backend == "megatron"
    assert "30B-A3B" in config.model.path
    family, sizes = (
        ("qwen3_vl_moe", {"text_config": A3B}) if "-VL-" in config.model.path else ("qwen3_moe", A3B)
    )
    transformers.AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: version(name.replace("megatron-core", "torch"))
    )
    config = replace(config, model=ModelOptions(path=str(tmp_path)))
    config.check_layouts()
    with pytest.raises(UserError, match="4 key heads"):
        replace(config, actor=replace(config.actor, tensor_parallel=8)).check_layouts()
