"""Bulk fields stay in the object store, and the controller's batch holds only references to them."""

import asyncio
from collections.abc import Awaitable, Collection

import numpy as np
import torch

from treadle.protocol import DataProto

REFERENCES = "references"  # a row field: the object that holds the row's bulk fields, and its row there


def set_aside(batch: DataProto, names: Collection[str]) -> tuple[DataProto, DataProto]:
    """The batch without the named fields, and with only those."""
    fields = [*batch.token_fields, *batch.row_fields]
    light = batch.select(*(name for name in fields if name not in names))
    return light, batch.select(*(name for name in fields if name in names))


def refer(light: DataProto, bulk: Awaitable[DataProto]) -> None:
    light[REFERENCES] = np.fromiter(((bulk, row) for row in range(len(light))), object)


def to_send(batch: DataProto, names: Collection[str]) -> DataProto:
    """The named fields, or references to them. Without rows there is none, so empty fields stand in."""
    if REFERENCES not in batch:
        return batch.select(*names)
    part = batch.select(REFERENCES, *(name for name in names if name in batch))
    for name in names:
        if not len(part) and name not in part:
            part.set_flat(name, torch.empty(0, dtype=torch.long))
    return part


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
