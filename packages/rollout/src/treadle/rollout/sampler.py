"""What every generation back end offers."""

from collections.abc import Mapping
from typing import Protocol

from treadle.protocol import Completion, Request, Transport, Weights


class Sampler(Protocol):
    """Takes token ids and gives token ids."""

    async def generate(self, request: Request) -> Completion:
        """Continues the request's tokens. Concurrent calls are batched."""

    async def abort(self, request_id: str | None = None, *, reset_cache: bool = True) -> list[str]:
        """Ends one request, or all, with what they have so far. Returns the ids that it stopped.

        Ending all also empties the prefix cache, unless `reset_cache` is false.
        """

    async def inlet(self, *, near: bool) -> Transport:
        """The way by which the next `load` takes its weights. Generation may wait for that `load`.

        Args:
            near: whether this process sends them.
        """

    async def load(self, weights: Weights, version: int) -> None:
        """Takes new weights and forgets what the old ones computed. Running requests go on."""

    async def sleep(self) -> None:
        """Gives up the device's memory. Requests wait until `wake(cache=True)`."""

    async def wake(self, *, cache: bool) -> None:
        """Takes memory for the weights, which is enough for `load`, and with `cache` generates again."""


def check_shapes(shapes: Mapping[str, tuple[int, ...]], weights: Weights) -> None:
    """Refuses an update that is not of exactly the model with these `shapes`."""
    if odd := sorted({name for name, _ in shapes.items() ^ weights.shapes.items()}):
        raise ValueError(f"{len(odd)} weights are missing, unknown or of another shape, such as {odd[0]}")
