"""What the hardware could do, and the engine and the sampler alone against that."""

import asyncio
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from head import timed
from random_models import token_rows

from treadle import algos
from treadle.engines import Engine, EngineOptions, ModelOptions, TrainOptions, models
from treadle.kernels import FrozenLinear
from treadle.protocol import DataProto, Loss, Request, Sampling
from treadle.rollout import NativeOptions, NativeSampler


@dataclass(frozen=True)
class Machine:
    flops: float  # each second, in a large matrix product
    bandwidth: float  # bytes read each second
    itemsize: int  # of the precision of compute

    @classmethod
    def measure(cls, device: torch.device) -> "Machine":
        return cls(_product_rate(device), _bandwidth(device), models.compute_dtype("auto", device).itemsize)

    def __str__(self) -> str:
        return f"{self.flops / 1e9:,.0f} GFLOP/s, {self.bandwidth / 1e9:,.0f} GB/s"

    def step_seconds(self, model: str, read: int, sampled: list[int], *, critic: bool = False) -> float:
        """The least for a step of a dense model: its linear layers, and nothing else.

        A decode step takes the longer of its products and of reading the weights.

        Args:
            read: the tokens of prompts and observations.
            sampled: those of each response.
        """
        body, head = parameters(model)
        forward = 2 * body * (read + sum(sampled))
        flops = 2 * body * read + (7 if critic else 3) * forward + 6 * head * sum(sampled)
        rows = (sum(length > at for length in sampled) for at in range(max(sampled)))
        decoding = sum(max(2 * count / self.flops, self.itemsize / self.bandwidth) for count in rows)
        return flops / self.flops + (body + head) * decoding


def parameters(model: str) -> tuple[int, int]:
    """Those of the blocks, and those of the output layer."""
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(models.load_config(ModelOptions(path=model)))
    head = empty.get_output_embeddings().weight.numel()
    return empty.base_model.num_parameters(exclude_embeddings=True), head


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

    rate = rows * length / seconds(lambda: engine.update(batch, Loss(loss, ("logp",))), engine.device)
    config = models.load_config(ModelOptions(path=model))
    # Causal attention is half of the square, and nothing that is recomputed counts.
    attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * length
    flops = rate * 6 * (sum(parameters(model)) + attention)
    return {
        "tokens_per_s": rate,
        "tflops": flops / 1e12,
        "share_of_a_large_product": flops / _product_rate(engine.device),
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
        spent = timed(lambda: runner.run(generate(sequences, new)), str(device))
    config, size = models.load_config(options), models.compute_dtype("auto", device).itemsize
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cached = sum(n * (prompt + (n - 1) / 2) for n in lengths)
    read = size * (max(lengths) * sum(parameters(model)) + cached * per_token) / spent
    bandwidth = _bandwidth(device)
    return {
        "tokens_per_s": sum(lengths) / spent,
        "bandwidth_gb_s": bandwidth / 1e9,
        "share_of_bandwidth": read / bandwidth,
    }


def seconds(step: Callable[[], object], device: torch.device) -> float:
    """The median of three, after one to warm up."""
    return statistics.median([timed(step, str(device)) for _ in range(4)][1:])


def _product_rate(device: torch.device) -> float:
    """The best of torch's product, and those with a weight that is packed ahead, of many rows and of few."""
    square = torch.randn(*[960 if device.type == "cpu" else 8192] * 2, device=device)
    square = square.to(models.compute_dtype("auto", device))

    def rate(product: Callable[[torch.Tensor], object], parts: int) -> float:
        inputs = 10 * square.chunk(parts)
        return 10 * 2 * len(square) ** 3 / seconds(lambda: [product(x) is None for x in inputs], device)

    packed = FrozenLinear(square, None)
    return max(rate(square.matmul, 1), rate(packed, 1), rate(packed, 10))


def _bandwidth(device: torch.device) -> float:
    block = torch.ones(2**27 if device.type == "cpu" else 2**30, device=device)
    return block.nbytes / seconds(block.sum, device)
