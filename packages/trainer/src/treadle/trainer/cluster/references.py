"""Bulk fields stay in the object store, and the controller's batch holds only references to them."""

import asyncio
from collections.abc import Awaitable, Collection

import numpy as np

from treadle.protocol import DataProto

REFERENCES = "references"  # a row field: the object that holds the row's bulk fields, and its row there


def set_aside(batch: DataProto, names: Collection[str]) -> tuple[DataProto, DataProto]:
    """The batch without the named fields, and with only those."""
    fields = [*batch.token_fields, *batch.row_fields]
    light = batch.select(*(name for name in fields if name not in names))
    return light, batch.select(*(name for name in fields if name in names))


def refer(light: DataProto, bulk: Awaitable[DataProto]) -> None:
    light[REFERENCES] = np.fromiter(((bulk, row) for row in range(len(light))), object)


async def resolved(light: DataProto) -> DataProto:
    """Any rows of any batches that `refer` marked, with their bulk fields again."""
    if REFERENCES not in light or not len(light):
        return light
    objects = list(dict.fromkeys(bulk for bulk, _ in light[REFERENCES]))
    parts = await asyncio.gather(*objects)
    starts = dict(zip(objects, np.cumsum([0, *map(len, parts)]), strict=False))
    batch = DataProto.concat(parts)[[starts[bulk] + row for bulk, row in light[REFERENCES]]]
    batch.update(light)
    return batch
