"""`treadle generate` on real servers, to which no engine sends weights."""

import asyncio
import json
from pathlib import Path

import pytest
import tiny_models
import torch
from serving import started

from treadle.engines.models import ModelOptions
from treadle.rollout import SamplerOptions, open_sampler
from treadle.trainer import load_config
from treadle.trainer.generation import GenerationConfig, write_generations


async def responses(name, rollout, *more):
    keys = [f"model.path={tiny_models.folder()}", "model.dtype=float32", "data.val=val.jsonl", *more]
    rollout = json.dumps(rollout | {"temperature": 0, "max_tokens": 8})
    await write_generations(
        load_config(GenerationConfig, None, [*keys, f"rollout={rollout}", f"run.dir={name}"])
    )
    return [
        json.loads(line)["responses"] for line in Path(name, "generations.jsonl").read_text().splitlines()
    ]


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_server_that_is_started_gets_the_adapter(task, backend):
    adapter = f"model.lora_adapter={tiny_models.adapter()}"
    served = asyncio.run(responses("served", started(backend, memory_share=0.5), adapter))
    assert served == asyncio.run(responses("adapted", started("native"), adapter))
    assert served != asyncio.run(responses("plain", started("native")))


def test_a_running_server_with_other_weights_gets_the_model_s(task):
    async def served():
        other = ModelOptions(path=tiny_models.folder(seed=1), dtype="float32")
        place = {"longest": 128, "device": torch.device("cpu"), "logs": Path("logs")}
        async with open_sampler(other, SamplerOptions(**started("vllm")), **place) as pool:
            return await responses("served", {"backend": "vllm", "urls": [pool.replicas[0].url]})

    assert asyncio.run(served()) == asyncio.run(responses("plain", started("native")))
