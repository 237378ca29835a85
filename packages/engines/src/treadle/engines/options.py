"""How an engine runs and trains its model."""

from dataclasses import dataclass
from typing import Literal

from treadle.protocol import option


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """An engine that only infers."""

    backend: Literal["fsdp"] = option("fsdp", "What runs the model. On one rank, FSDP wraps nothing.")
    micro_batch_tokens: int | None = option(
        None, "The most tokens in one pass, a shared prompt counted once; null works it out.", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class TrainOptions(EngineOptions):
    """An engine with an AdamW optimizer."""

    lr: float = option(1e-6, "The learning rate.", ge=0)
    betas: tuple[float, float] = option((0.9, 0.999), "AdamW's decay rates.")
    weight_decay: float = option(0.0, "AdamW's weight decay.", ge=0)
    grad_clip: float | None = option(1.0, "Scale the gradient down to this norm; null never does.", gt=0)

    def __post_init__(self) -> None:
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas must be at least 0 and less than 1")
