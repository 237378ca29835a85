"""Places engines and the sampler, and gives handles whose methods are awaited."""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Literal

from treadle.engines import Engine, EngineOptions, models
from treadle.protocol import DataProto, Loss, Metrics, on_compute_thread
from treadle.rollout import Sampler, open_sampler
from treadle.trainer.config import Config
from treadle.trainer.heap import tune_heap
from treadle.trainer.metrics import StepMetrics

Role = Literal["actor", "critic", "reference"]

_INFER_PHASE = {"actor": "old_log_prob", "critic": "values", "reference": "ref"}  # verl's names


class EngineHandle:
    """An `Engine` that computes off the event loop. Its calls are timed under its role."""

    def __init__(
        self, role: Role, engine: Engine, metrics: StepMetrics, rate: Callable[[], float | None]
    ) -> None:
        self._rate = rate
        self._role = role
        self._engine = engine
        self._metrics = metrics

    async def infer(self, batch: DataProto, outputs: Collection[str]) -> DataProto:
        with self._metrics.timing(_INFER_PHASE[self._role]):
            return await on_compute_thread(self._engine.infer, batch, outputs)

    async def update(self, batch: DataProto, loss: Loss) -> Metrics:
        with self._metrics.timing(f"update_{self._role}"):
            metrics = await on_compute_thread(self._engine.update, batch, loss, self._rate())
        return {name if "/" in name else f"{self._role}/{name}": value for name, value in metrics.items()}

    async def send_to(self, sampler: Sampler, version: int) -> None:
        with self._metrics.timing("update_weights"):
            weights = self._engine.manifest(await sampler.inlet(near=True))
            await asyncio.gather(
                on_compute_thread(self._engine.send, weights), sampler.load(weights, version)
            )

    async def place_optimizer(self) -> None:
        await on_compute_thread(self._engine.place_optimizer)

    async def save(self, path: Path) -> None:
        await on_compute_thread(self._engine.save, path)

    async def load(self, path: Path, *, optimizer: bool) -> None:
        await on_compute_thread(self._engine.load, path, optimizer=optimizer)

    async def export(self, path: Path) -> None:
        await on_compute_thread(self._engine.export, path)


class LocalCluster:
    """Everything in this process, on one device."""

    def __init__(self, config: Config, metrics: StepMetrics) -> None:
        self._config = config
        self._metrics = metrics
        self.device = models.default_device()
        self.dtype = models.compute_dtype(config.model.dtype, self.device)
        if self.device.type == "cpu":
            tune_heap()

    async def engine(
        self, role: Role, options: EngineOptions, rate: Callable[[], float | None]
    ) -> EngineHandle:
        """`rate` gives the learning rate of the moment."""
        engine = await on_compute_thread(
            Engine,
            self._config.model,
            options,
            head="value" if role == "critic" else "logp",
            temperature=self._config.rollout.temperature,
            device=self.device,
        )
        return EngineHandle(role, engine, self._metrics, rate)

    async def sampler(self, longest: int, cleanup: contextlib.AsyncExitStack) -> Sampler:
        config = self._config
        logs = config.run.dir / "logs"
        return await cleanup.enter_async_context(
            open_sampler(config.model, config.rollout, longest=longest, device=self.device, logs=logs)
        )
