"""Sets up the controller's process, and opens the cluster that the config names."""

import contextlib
import importlib.util
import os
from collections.abc import AsyncIterator, Awaitable, Callable

import transformers

from treadle.engines import models
from treadle.protocol import UserError, on_compute_thread
from treadle.trainer.cluster.ranks import Cluster, Ranks
from treadle.trainer.cluster.ray_session import is_private, ray_session
from treadle.trainer.cluster.worker import Worker
from treadle.trainer.config import RunConfig
from treadle.trainer.episodes import Episodes
from treadle.trainer.heap import tune_heap


async def prepare_process(config: RunConfig) -> None:
    """Call it first: glibc gives each thread that starts earlier a heap of its own, which is not tuned.

    Later threads are dealt out among the heaps, the main one first, so the compute thread starts here.
    """
    transformers.logging.disable_progress_bar()
    if config.cluster.kind == "ray" or models.default_device().type == "cpu":
        tune_heap()
        # In that one heap the tokenizer's threads wait for each other, and take longer than one does.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        await on_compute_thread(lambda: None)


@contextlib.asynccontextmanager
async def open_cluster(
    config: RunConfig, say: Callable[[str], None], read: Callable[[], Awaitable[Episodes | None]]
) -> AsyncIterator[Cluster]:
    """`read` checks the inputs, and gives the player for a worker in this process; each on Ray opens its own.

    It comes first, so that a fault holds no shared devices. A private Ray instance starts its workers before.
    """
    if config.cluster.kind == "local":
        async with contextlib.aclosing(Worker(config, await read())) as worker:
            yield Cluster({"actor": Ranks([worker])}, [worker])
        return
    if not importlib.util.find_spec("ray"):
        raise UserError("cluster.kind: Ray is not installed. Install treadle with its extra, treadle[ray].")
    if not (private := is_private(config.cluster)):
        await read()
    async with ray_session(config.cluster, say) as deadline:
        from treadle.trainer.cluster.ray_cluster import ray_cluster  # Ray reads its settings on import

        async with ray_cluster(config, deadline, say, read if private else None) as cluster:
            yield cluster
