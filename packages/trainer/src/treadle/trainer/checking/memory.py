"""Estimates what each role takes of a device, from models that have shapes and no values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from treadle.engines import EngineOptions, ModelOptions, TrainOptions, models
from treadle.engines.memory import Costs, MemoryPlan
from treadle.trainer.checking.showing import as_table
from treadle.trainer.config import Config, RunConfig

_NF4 = 0.5 + 4 / 64  # bytes for each value, with a scale for each 64


@dataclass(frozen=True)
class Role:
    name: str
    options: EngineOptions
    model: ModelOptions
    classifies: bool = False


class Estimate(NamedTuple):
    """Bytes on each device of the role. A run makes `work` smaller if it must."""

    name: str
    home: str  # roles with the same share their devices
    weights: float
    gradients: float = 0
    optimizer: float = 0  # AdamW's moments, and the float32 masters of weights that are not float32
    work: float = 0  # an engine's activations
    cache: float = 0


def describe_memory(config: RunConfig, roles: Sequence[Role], longest: int) -> str:
    device = models.default_device()
    estimates = list(estimate(config, roles, longest, device))
    table = [["GiB on each device", "weights", "gradients", "optimizer", "activations", "cache", "all"]]
    for home in dict.fromkeys(each.home for each in estimates):
        rows = [(each.name, *each[2:]) for each in estimates if each.home == home]
        if len(rows) > 1:  # they take turns to compute
            _, weights, gradients, optimizer, work, cache = zip(*rows, strict=True)
            rows.append(("together", sum(weights), sum(gradients), sum(optimizer), max(work), sum(cache)))
        table += [
            [name, *(f"{size / 2**30:.2f}" if size else "" for size in (*sizes, sum(sizes)))]
            for name, *sizes in rows
        ]
    dtype = str(models.compute_dtype(config.model.dtype, device)).removeprefix("torch.")
    return (
        f"{as_table(table)}\nThese are estimates, in {dtype}, for rows of {longest:,} tokens. This machine's "
        f"{device.type} has {models.free_memory(device) / 2**30:.1f} GiB free.\n"
        "If memory is short, a run shrinks activations and cache, and moves the optimizer to the host."
    )


def estimate(
    config: RunConfig, roles: Sequence[Role], longest: int, device: torch.device
) -> Iterator[Estimate]:
    dtype, cluster = models.compute_dtype(config.model.dtype, device), config.cluster
    rows = config.run.prompts_per_step * (
        config.sampler.n if config.sampler else 1 + hasattr(config, "preference")
    )
    bases: set[str] = set()  # the homes at which an adapter's base is counted already

    def weights(shapes: _Shapes, model: ModelOptions, home: str, whole: bool) -> float:
        shared = model.has_adapter and whole and home in bases
        bases.update([home] * (model.has_adapter and whole))
        return shapes.trained * dtype.itemsize if shared else shapes.bytes

    for role in roles:
        options, home = role.options, cluster.home_of(role.name)
        shapes, ranks = _Shapes(role.model, dtype, classifies=role.classifies), cluster.own_workers[home]
        share = shapes.share(options, 1 if role.model.quantize else ranks)
        found = Estimate(role.name, home, weights(shapes, role.model, home, share == 1) * share)
        plan = MemoryPlan(device, options, None, None, adapter=role.model.has_adapter)
        tokens = max(min(plan.token_budget(0), rows * longest), longest)
        tokens //= options.slices * options.tensor_parallel
        if not isinstance(options, TrainOptions):
            yield found._replace(work=tokens * shapes.costs.block)
            continue
        # Megatron spreads the optimizer over all ranks.
        own = shapes.trained * (1 / ranks if options.backend == "megatron" else share)
        yield found._replace(
            gradients=4 * shapes.trained * share,
            optimizer=0
            if options.offload_optimizer and device.type != "cpu"
            else own * (8 + 4 * (dtype.itemsize < 4)),
            work=shapes.costs.activations(tokens, shapes.costs.blocks if options.recompute else 0),
        )

    if isinstance(config, Config):
        rollout, home = config.rollout, "sampler" if cluster.samplers else "actor"
        if not rollout.external:
            shapes, native = _Shapes(config.model, dtype), rollout.backend == "native"
            tokens = rollout.cache_tokens or min(rollout.max_sequences, rows if roles else 2**31) * longest
            size = weights(shapes, config.model, home, native) / rollout.tensor_parallel
            yield Estimate("sampler", home, size, cache=tokens * shapes.cache / rollout.tensor_parallel)
        if config.classifier.path and not config.classifier.url:
            judge = ModelOptions(
                path=config.classifier.path, trust_remote_code=config.classifier.trust_remote_code
            )
            yield Estimate("classifier", home, _Shapes(judge, dtype, classifies=True).bytes)


class _Shapes:
    """The sizes of one model."""

    def __init__(self, options: ModelOptions, dtype: torch.dtype, *, classifies: bool = False) -> None:
        model, size = models.empty_model(options, classifier=classifies), dtype.itemsize
        blocks, text = models.blocks_of(model), model.config.get_text_config()
        matrices = [each for block in blocks for each in block.parameters() if each.ndim > 1]
        plain = sum(each.numel() for each in matrices if each.ndim == 2)
        self._experts = sum(each.numel() for each in matrices if each.ndim == 3) * models.has_experts(
            model.config
        )
        # A block saves about the input and the output of each product.
        chosen = getattr(text, "num_experts_per_tok", 1)
        saved = sum(sum(each.shape[-2:]) * (chosen if each.ndim == 3 else 1) for each in matrices)
        width, count = model.get_input_embeddings().weight.shape[1], max(len(blocks), 1)
        self.costs = Costs(count, size * saved / count, size * width, 0)
        self.cache = size * _cached(text, width, count)

        if options.has_adapter:
            models.Adapter(model, options)
        for module in models.tower_of(model) if options.freeze_vision else ():
            module.requires_grad_(False)
        self._all = sum(each.numel() for each in model.parameters())
        self.trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        self.bytes = size * self._all - (size - _NF4) * plain * bool(options.quantize)

    def share(self, options: EngineOptions, ranks: int) -> float:
        """Of the weights, on each rank."""
        if options.backend == "fsdp":
            return 1 / min(options.shard_size or ranks, ranks)
        experts = self._experts / (options.expert_parallel * options.expert_tensor_parallel)
        return (
            (experts + (self._all - self._experts) / options.tensor_parallel)
            / options.pipeline_parallel
            / self._all
        )


def _cached(config: Any, width: int, layers: int) -> int:
    """The keys and values of a token, if every layer has attention."""
    heads = getattr(config, "num_attention_heads", 1)
    head = getattr(config, "head_dim", None) or width // heads
    return 2 * layers * head * (getattr(config, "num_key_value_heads", None) or heads)
