"""Gives servers the weights in a model's files, where there is no engine to send any."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from treadle.engines import models
from treadle.protocol import Weights, on_compute_thread
from treadle.rollout.sampler import Sampler


async def load_stored(sampler: Sampler, model: models.ModelOptions, device: torch.device) -> None:
    """An adapter is merged. The model is read to the host's memory, since the servers have the device's."""
    shapes = {name: tuple(value.shape) for name, value in models.empty_model(model).named_parameters()}
    dtype = models.compute_dtype(model.dtype, device)
    precision: Any = str(dtype).removeprefix("torch.")
    stored = await on_compute_thread(models.read_placed, replace(model, dtype=precision), torch.device("cpu"))
    adapter = await on_compute_thread(models.Adapter, stored, model) if model.has_adapter else None

    def exact(name: str) -> Tensor:
        return adapter.start[name] if adapter and name in adapter.start else stored.get_parameter(name).data

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name in shapes:
            yield name, (adapter.merged(name, exact) if adapter else exact(name)).to(device, dtype)

    transport = await sampler.inlet(near=True)
    loading = asyncio.ensure_future(sampler.load(Weights(shapes, transport), 0))
    try:
        await asyncio.gather(loading, on_compute_thread(transport.send, tensors()))
    finally:
        loading.cancel()
