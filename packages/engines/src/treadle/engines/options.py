"""How an engine runs and trains its model."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from treadle.protocol import option

# Those that only one back end reads.
_KEYS = {
    "fsdp": ("shard_size", "sequence_parallel"),
    "megatron": (
        "tensor_parallel",
        "pipeline_parallel",
        "stage_layers",
        "context_parallel",
        "expert_parallel",
        "expert_tensor_parallel",
        "megatron",
    ),
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """An engine that only infers."""

    backend: Literal["fsdp", "megatron"] = option(
        "fsdp", "What runs the model. On one rank, FSDP wraps nothing."
    )
    micro_batch_tokens: int | None = option(
        None, "The most tokens in one pass of a rank, a shared prompt counted once; null works it out.", ge=1
    )
    offload_model: bool = option(False, "Keep the model in host memory between its turns.")
    shard_size: int | None = option(
        None, "The ranks that share one copy of the model; null is all, and 1 gives each its own.", ge=1
    )
    sequence_parallel: int = option(1, "The ranks that split each pass by its tokens (Ulysses).", ge=1)
    tensor_parallel: int = option(
        1, "Megatron: the ranks that split each layer, and the tokens between them.", ge=1
    )
    pipeline_parallel: int = option(1, "Megatron: the stages among which the layers are divided.", ge=1)
    stage_layers: tuple[int, ...] | None = option(
        None, "Megatron: the layers of each stage; null is equal shares."
    )
    context_parallel: int = option(1, "Megatron: the ranks that split each pass by its tokens.", ge=1)
    expert_parallel: int = option(1, "Megatron: the ranks among which a layer's experts are divided.", ge=1)
    expert_tensor_parallel: int = option(1, "Megatron: the ranks that split each expert.", ge=1)
    megatron: dict[str, Any] = option(dict, "Megatron: further options of its TransformerConfig.")

    def check_ranks(self, ranks: int) -> None:
        """Raises unless the layout fits the back end, and that many ranks."""
        for backend, names in _KEYS.items():
            for name in names:
                if backend != self.backend and getattr(self, name) != getattr(EngineOptions(), name):
                    raise ValueError(f"{name}: this has no effect without backend={backend}. Leave it out.")
        if (layers := self.stage_layers) is not None and (
            len(layers) != self.pipeline_parallel or min(layers) < 1
        ):
            raise ValueError(
                f"stage_layers: give each of the {self.pipeline_parallel} pipeline stages a layer or more."
            )
        for names in (("tensor_parallel", "context_parallel"), ("expert_tensor_parallel", "expert_parallel")):
            sizes = {
                name: size for name in (*names, "pipeline_parallel") if (size := getattr(self, name)) > 1
            }
            if ranks % math.prod(sizes.values()):
                product = " times ".join(f"{name} ({size})" for name, size in sizes.items())
                raise ValueError(f"{product} must divide the number of ranks ({ranks})")
        for name in ("shard_size", "sequence_parallel"):
            if ranks % (size := getattr(self, name) or ranks):
                raise ValueError(f"{name} ({size}) must divide the number of ranks ({ranks})")

    def shares(self, ranks: int) -> list[int]:
        """For each rank, which part of a batch it gets. The parts count from 0."""
        width, stage = self.tensor_parallel * self.slices, ranks // self.pipeline_parallel
        return [rank % stage // width for rank in range(ranks)]

    def layers_by_stage(self, layers: int) -> tuple[int, ...]:
        return self.stage_layers or (layers // self.pipeline_parallel,) * self.pipeline_parallel

    @property
    def slices(self) -> int:
        """How many ranks split a pass by its tokens."""
        return self.sequence_parallel * self.context_parallel


@dataclass(frozen=True, kw_only=True)
class TrainOptions(EngineOptions):
    """An engine with an AdamW optimizer."""

    lr: float = option(1e-6, "The learning rate, at its peak.", ge=0)
    schedule: Literal["constant", "linear", "cosine"] = option(
        "constant", "How the rate falls after warm-up."
    )
    warmup_steps: int = option(0, "The steps over which the rate rises to its peak.", ge=0)
    warmup_ratio: float = option(0.0, "The same as a share of the run's steps, rounded down.", ge=0, le=1)
    min_lr_ratio: float = option(0.0, "The share of the peak towards which the rate falls.", ge=0, le=1)
    betas: tuple[float, float] = option((0.9, 0.999), "AdamW's decay rates.")
    weight_decay: float = option(0.0, "AdamW's weight decay.", ge=0)
    grad_clip: float | None = option(1.0, "Scale the gradient down to this norm; null never does.", gt=0)
    recompute: bool | None = option(
        None, "Recompute the blocks in the backward pass; null does as few as needed."
    )
    offload_optimizer: bool | None = option(
        None, "Keep and step the optimizer on the host; null does if needed."
    )
    router_aux_coef: float = option(
        0.0, "The weight of the loss that spreads each row over the experts.", ge=0
    )

    def __post_init__(self) -> None:
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas must be at least 0 and less than 1")
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("set warmup_steps or warmup_ratio, and not both")
        if self.min_lr_ratio and self.schedule == "constant":
            raise ValueError("min_lr_ratio has no effect with a constant schedule")

    def lr_at(self, step: int, steps: int) -> float:
        """The rate in step 1 to `steps`. No step is wasted on a rate of zero."""
        warmup = self.warmup_steps or int(self.warmup_ratio * steps)
        if step <= warmup:
            return self.lr * step / warmup
        done = (step - 1 - warmup) / (steps - warmup)
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
            self.schedule
        ]
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * left)
