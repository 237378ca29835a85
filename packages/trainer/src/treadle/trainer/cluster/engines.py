"""An engine on any number of ranks, as an app's loop sees it."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from treadle.engines import EngineOptions
from treadle.protocol import DataProto, Loss, Metrics
from treadle.trainer.cluster.balancing import balanced_rows
from treadle.trainer.cluster.ranks import Cluster, Ranks
from treadle.trainer.cluster.references import to_send
from treadle.trainer.cluster.worker import Role, Worker
from treadle.trainer.metrics import StepMetrics

R = TypeVar("R")

_INFER_PHASE = {"actor": "old_log_prob", "critic": "values", "reference": "ref"}  # verl's names


@dataclass(frozen=True)
class EngineHandle:
    """Splits a batch among the ranks, and joins what they return. Its calls are timed under its role."""

    role: Role
    options: EngineOptions
    cluster: Cluster
    ranks: Ranks
    metrics: StepMetrics
    rate: Callable[[], float | None]  # the learning rate of the moment
    make_room: Callable[[], Awaitable[None]]  # on a device that a sampler shares

    async def start(self, settings: Mapping[str, Any]) -> None:
        await self.ranks.each(lambda worker: worker.add_engine(self.role, self.options, settings))

    async def infer(self, batch: DataProto, outputs: Collection[str], top_k: int = 0) -> DataProto:
        with self.metrics.timing(_INFER_PHASE.get(self.role, self.role)):
            rows, parts = await self._split(
                batch, None, lambda w, part: w.infer(self.role, part, outputs, top_k)
            )
            return parts[0] if len(parts) == 1 else DataProto.concat(parts)[np.concatenate(rows).argsort()]

    async def update(self, batch: DataProto, loss: Loss) -> Metrics:
        with self.metrics.timing(f"update_{self.role}"):
            shared, rate = self.cluster.share(loss), self.rate()
            _, results = await self._split(
                batch, loss, lambda worker, part: worker.update(self.role, part, shared, rate)
            )
        return {name if "/" in name else f"{self.role}/{name}": value for name, value in results[0].items()}

    async def evaluate(self, batch: DataProto, loss: Loss) -> Metrics:
        """`loss` and its metrics, without an update."""
        shared = self.cluster.share(loss)
        _, results = await self._split(batch, loss, lambda w, part: w.evaluate(self.role, part, shared))
        return results[0]

    async def place_optimizer(self) -> None:
        await self.make_room()
        await self.ranks.each(lambda worker: worker.place_optimizer(self.role))

    async def save(self, path: str) -> None:
        await self.ranks.each(lambda worker: worker.save(self.role, path))

    async def begin_save(self, path: str) -> None:
        """Returns once the state is copied. It is written while training goes on."""
        await self.ranks.each(lambda worker: worker.begin_save(self.role, path))

    async def end_save(self) -> None:
        await self.ranks.together(worker.end_save(self.role) for worker in self.ranks.workers)

    async def load(self, path: str, *, optimizer: bool) -> None:
        await self.ranks.each(lambda worker: worker.load(self.role, path, optimizer))

    async def export(self, path: str) -> None:
        await self.ranks.each(lambda worker: worker.export(self.role, path))

    async def _split(
        self, batch: DataProto, loss: Loss | None, call: Callable[[Worker, DataProto], Awaitable[R]]
    ) -> tuple[list[np.ndarray], list[R]]:
        """The rows of each part, and its result. Ranks that make passes together get the same part."""
        await self.make_room()
        ranks = self.ranks
        shares = self.options.shares(len(ranks.workers))
        rows = balanced_rows(batch, max(shares) + 1, loss.unit if loss else 1)
        names = ("tokens", "loss_mask", *(loss.fields if loss else ()))
        names += tuple(name for name in ("routes", "images") if name in batch)
        needed = to_send(batch, names)
        parts = [needed] if len(rows) == 1 else [to_send(needed[chosen], names) for chosen in rows]
        parts = list(map(self.cluster.share, parts))
        async with ranks.turn:
            calls = (call(worker, parts[share]) for share, worker in zip(shares, ranks.workers, strict=True))
            results = await ranks.together(calls)
        return rows, [results[shares.index(share)] for share in range(len(rows))]
