"""`Feed`: where a run's batches come from."""

import abc
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from treadle.protocol import DataProto, Metrics
from treadle.trainer.checkpoints import Checkpoints
from treadle.trainer.cluster import Cluster
from treadle.trainer.data import Inputs
from treadle.trainer.episodes import Episodes
from treadle.trainer.record import Record


@dataclass(frozen=True)
class Measure:
    """An app's own figures for data.val.

    Args:
        of: gives means over a batch's trained tokens, or with `by_row` over its rows.
        core: the figure that matters. Less is better, unless it `rises`.
    """

    of: Callable[[DataProto], Awaitable[Metrics]]
    core: str = "loss"
    rises: bool = False
    by_row: bool = False

    async def over(self, batches: Iterable[tuple[str, DataProto]]) -> tuple[Metrics, float | None]:
        """The figures for each data source that `batches` name, and a score for them all."""
        sums: dict[tuple[str, str], float] = {}
        sizes: Counter[str] = Counter()
        for source, batch in batches:
            if size := len(batch) if self.by_row else int(batch.flat("loss_mask").sum()):
                sizes[source] += size
                for name, value in (await self.of(batch)).items():
                    sums[source, name] = sums.get((source, name), 0.0) + value * size
        metrics = {
            f"val-{'core' if name == self.core else 'aux'}/{source}/{name}": total / sizes[source]
            for (source, name), total in sums.items()
        }
        mean = sum(sums[source, self.core] for source in sizes) / sizes.total() if sizes else None
        return metrics, mean if self.rises or mean is None else -mean


class Feed(abc.ABC):
    """A run calls `read`, `place` and `start` in turn, and then the rest."""

    inputs: Inputs
    player: Episodes | None = None  # for a worker in this process

    @abc.abstractmethod
    async def read(self, record: Record, cleanup: contextlib.AsyncExitStack) -> None:
        """Sets `inputs`, and checks all that it can without weights."""

    async def place(self, cluster: Cluster) -> None:  # noqa: B027
        """Before any engine is made."""

    @abc.abstractmethod
    async def start(self, checkpoints: Checkpoints) -> int:
        """Resumes its place in the data. Returns the steps of the whole run, if nothing is filtered out."""

    @abc.abstractmethod
    def last_step(self, step: int) -> int:
        """When the run ends, as seen after `step`."""

    @abc.abstractmethod
    async def next(self, step: int) -> DataProto: ...

    async def make_room(self) -> None:  # noqa: B027
        """An engine is about to compute."""

    async def publish(self, version: int) -> None:  # noqa: B027
        """The actor has new weights."""

    @abc.abstractmethod
    async def end_step(self, step: int, began: float) -> None:
        """Records the step, which `began` by `time.perf_counter`."""

    @abc.abstractmethod
    async def validate(self, step: int, measure: Measure | None) -> float | None:
        """Records the figures of data.val, and returns a score of which more is better."""

    async def close(self) -> None:  # noqa: B027
        """Ends whatever is in flight."""

    def complete(self, model: Path) -> None:
        """Adds what an exported model needs beside its weights."""
        if self.inputs.processor:
            self.inputs.processor.save(model)
        self.inputs.tokenizer.save_pretrained(model)
