"""Has an idle core fault in the pages that the weights will take, while Python is busy with the checks."""

import threading

import numpy as np

from treadle.engines import models
from treadle.trainer.config import RunConfig

_TRAINING_BYTES = 12  # of a weight: its master and two moments
_MOST_BYTES = 2**31  # more would not be ready in time


def warm_heap(config: RunConfig, *, in_worker: bool = False) -> None:
    """Call it after `tune_heap`, whose heap keeps the pages. They are fewer than the run takes anyway."""
    model, cluster = config.model, config.cluster
    alone = cluster.kind == "local" or (
        in_worker and sum(cluster.own_workers.values()) + cluster.samplers == 1
    )
    loads = config.trains or (config.sampler and config.sampler.backend == "native")
    if alone and loads and not model.has_adapter and (device := models.default_device()).type == "cpu":
        each = _TRAINING_BYTES if config.trains else models.compute_dtype(model.dtype, device).itemsize
        size = min(each * models.stored_weights(model.path), _MOST_BYTES)
        threading.Thread(target=np.ones, args=(size, np.uint8), daemon=True).start()
