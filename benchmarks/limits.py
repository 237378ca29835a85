"""Times the engine and the sampler alone, against what the hardware could do."""

import asyncio
import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers
from head import timed
from random_models import token_rows

from treadle import algos
from treadle.engines import Engine, EngineOptions, ModelOptions, TrainOptions, models
from treadle.protocol import DataProto, Loss, Request, Sampling
from treadle.rollout import NativeOptions, NativeSampler


def training(model: str, length: int, rows: int, options: TrainOptions | None = None) -> dict[str, float]:
    """Whole updates, with the clipped loss on every token and no shared prefix."""
    engine = Engine(ModelOptions(path=model), options or TrainOptions())
    batch = DataProto.from_lists(
        {"tokens": token_rows(rows, length + 1), "loss_mask": [[False] + [True] * length] * rows}
    )

    def loss(given: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        logp, mask = given["logp"], given["mask"]
        terms = algos.POLICY_LOSSES["vanilla"](logp, logp.detach(), torch.ones_like(logp), mask)
        return terms.loss.sum() / (rows * length), terms.metrics

    rate = rows * length / _seconds(lambda: engine.update(batch, Loss(loss, ("logp",))), engine.device)
    config = models.load_config(ModelOptions(path=model))
    parameters = sum(weight.numel() for weight in engine.backend.weights().values())
    # Causal attention is half of the square, and nothing that is recomputed counts.
    attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * length
    flops = rate * 6 * (parameters + attention)
    square = torch.randn(*[512 if engine.device.type == "cpu" else 8192] * 2, device=engine.device)
    square = square.to(models.compute_dtype("auto", engine.device))
    best = 2 * len(square) ** 3 / _seconds(lambda: [square @ square for _ in range(10)], engine.device) * 10
    return {
        "tokens_per_s": rate,
        "tflops": flops / 1e12,
        "share_of_a_large_product": flops / best,
        "h100_mfu": flops / 989e12,
    }


def megatron(model: str, length: int, rows: int) -> dict[str, float]:
    """`training` on Megatron, and how far its log-probs are from FSDP's."""
    batch = DataProto.from_lists(
        {"tokens": token_rows(2, length), "loss_mask": [[False] + [True] * (length - 1)] * 2}
    )
    ours, theirs = (
        Engine(ModelOptions(path=model, compile=False), options).infer(batch, ["logp"]).flat("logp")
        for options in (EngineOptions(backend="megatron"), EngineOptions())
    )
    figures = training(model, length, rows, TrainOptions(backend="megatron"))
    return figures | {"logp_error": float((ours - theirs).abs().mean())}


def decoding(model: str, sequences: int, prompt: int, new: int) -> dict[str, float]:
    """Decode steps with distinct prompts. The limit is reading the weights and each row's cache once."""
    options, device = ModelOptions(path=model), models.default_device()
    cache_tokens = sequences * (prompt + new + 32)
    sampler = NativeSampler(options, NativeOptions(max_sequences=sequences, cache_tokens=cache_tokens))
    prompts = token_rows(sequences, prompt)
    lengths: list[int] = []

    async def generate(seed: int, tokens: int) -> None:
        requests = [Request(row, Sampling(max_tokens=tokens), seed + i) for i, row in enumerate(prompts)]
        lengths[:] = [len(done.tokens) for done in await asyncio.gather(*map(sampler.generate, requests))]

    with asyncio.Runner() as runner:
        runner.run(generate(0, 8))  # leaves the prompts in the cache, and captures the graph
        seconds = timed(lambda: runner.run(generate(sequences, new)), str(device))
    config, size = models.load_config(options), models.compute_dtype("auto", device).itemsize
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cached = sum(n * (prompt + (n - 1) / 2) for n in lengths)
    read = size * (max(lengths) * parameters + cached * per_token) / seconds
    block = torch.zeros(2**20 if device.type == "cpu" else 2**30, device=device)
    bandwidth = block.nbytes / _seconds(block.sum, device)
    return {
        "tokens_per_s": sum(lengths) / seconds,
        "bandwidth_gb_s": bandwidth / 1e9,
        "share_of_bandwidth": read / bandwidth,
    }


def _seconds(step: Callable[[], object], device: torch.device) -> float:
    """The median of three, after one to warm up."""
    return statistics.median([timed(step, str(device)) for _ in range(4)][1:])
