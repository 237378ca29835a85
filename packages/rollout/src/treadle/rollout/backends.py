"""Chooses a sampler's back end, and opens it."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from treadle.engines.models import ModelOptions
from treadle.protocol import on_compute_thread, option
from treadle.rollout.native import NativeOptions, NativeSampler
from treadle.rollout.sampler import Sampler


@dataclass(frozen=True, kw_only=True)
class SamplerOptions(NativeOptions):
    """What generates, and how it is set up."""

    backend: Literal["native"] = option(..., "What generates.")

    @property
    def devices(self) -> int:
        """How many one sampler takes."""
        return 1

    @property
    def external(self) -> bool:
        """Whether others run it, so that it takes no device of ours."""
        return False

    def sleeps(self, device: torch.device) -> bool:
        """Whether a sampler that shares `device` with engines gives up its memory while they compute."""
        return False


@contextlib.asynccontextmanager
async def open_sampler(
    model: ModelOptions,
    options: SamplerOptions,
    *,
    longest: int | None,
    device: torch.device,
    logs: Path,
    devices: Sequence[str] | None = None,
    host: str = "127.0.0.1",
) -> AsyncIterator[Sampler]:
    """A sampler with the weights of `model`.

    Args:
        longest: the most tokens in a prompt and its response, if known.
        logs: a local folder for what servers print. It may not exist yet.
        devices: the ids of the accelerators to use; None for those that this process sees.
        host: this machine's address, as engines on other machines reach it.
    """
    yield await on_compute_thread(NativeSampler, model, options, longest=longest, device=device, host=host)
