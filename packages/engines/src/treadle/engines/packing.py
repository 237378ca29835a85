"""Lays a batch out as the model's inputs, in micro-batches. The shift by one happens here."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.engines.models import Pictures, grid_positions, mark_images, packed_inputs
from treadle.kernels import Segments, attention
from treadle.protocol import DataProto, Image


@dataclass(frozen=True)
class MicroBatch:
    rows: list[int]  # of the batch
    inputs: dict[str, Any]  # the model's arguments
    sources: Tensor  # for each token with a loss, row after row: the flat input position that predicts it
    held: Tensor | None = None  # where ranks split a pass: which of those tokens `sources` has
    lengths: tuple[int, ...] = ()  # how many of those tokens each row has
    routes: Tensor | None = None  # [flat input positions, layers, k]: the experts to replay
    unit: int = 1  # so many consecutive rows of the batch stay together

    def units(self) -> list[int]:
        return list(dict.fromkeys(row // self.unit for row in self.rows))

    def whole_rows(self) -> list[int]:
        """`rows`, and among them the other rows of their units, which have no token with a loss."""
        return [number * self.unit + offset for number in self.units() for offset in range(self.unit)]

    def owners(self) -> tuple[Tensor, Tensor]:
        """For each of `sources` its place in `rows`, and `lengths` as a tensor."""
        lengths = torch.tensor(self.lengths, device=self.sources.device)
        owners = torch.repeat_interleave(lengths, output_size=sum(self.lengths))
        return owners if self.held is None else owners[self.held], lengths


@dataclass(frozen=True)
class Row:
    index: int
    tokens: np.ndarray  # up to the one before the last token with a loss; those of images are marked
    sources: np.ndarray  # the position before each token with a loss
    routes: np.ndarray | None = None  # [tokens, layers, k]
    images: Sequence[Image] = ()

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """Rows share a prefix only as far as these are equal."""
        if self.routes is None:
            return self.tokens
        routes = self.routes.reshape(len(self.tokens), -1)
        return self.tokens + routes @ np.random.default_rng(0).integers(2**62, size=routes.shape[1])


def rows_with_loss(batch: DataProto, *, replay: bool = False) -> list[Row]:
    """They have the row field `images`, if there is one, and with `replay` the token field `routes`."""
    if replay and len(batch) and "routes" not in batch:
        raise ValueError("router replay needs the sampler's `routes`, and the batch has none")
    routes = batch.flat("routes").numpy(force=True) if replay and len(batch) else None
    tokens, mask = batch.flat("tokens").numpy(force=True), batch.flat("loss_mask").numpy(force=True)
    offsets = batch.offsets.tolist()
    rows = []
    for index, (start, end) in enumerate(itertools.pairwise(offsets)):
        sources = np.flatnonzero(mask[start:end]) - 1
        if len(sources) and sources[0] < 0:
            raise ValueError(f"row {index} has a loss on its first token, which nothing predicts")
        if len(sources):
            read = slice(start, start + sources[-1] + 1)
            if routes is not None and routes[read].min() < 0:
                raise ValueError(f"row {index} lacks the routes of some tokens")
            own = None if routes is None else routes[read]
            images = batch["images"][index] if "images" in batch else ()
            marked = mark_images(tokens[start:end], images)[: sources[-1] + 1]
            rows.append(Row(index, marked, sources, own, images))
    return rows


def filler(token: int, packed: bool, device: torch.device) -> MicroBatch:
    """A micro-batch of no rows, for a rank that has to make a pass with the others."""
    row = Row(0, np.full(2, token, np.int64), np.empty(0, np.int64))
    return dataclasses.replace(next((pack if packed else pad)([row], 2, device)), rows=[])


def pack(rows: list[Row], budget: int, device: torch.device, unit: int = 1) -> Iterator[MicroBatch]:
    """Prefix trees of at most `budget` tokens: what rows have in common at their start is there once."""
    # In dictionary order, no earlier row shares more with a row than the one just before it.
    units = sorted(_units(rows, unit), key=lambda own: own[0].keys.tobytes())
    rows = [row for own in units for row in own]
    shared = [0, *(_common_prefix(a.keys, b.keys) for a, b in itertools.pairwise(rows))][: len(rows)]
    new = [0, *itertools.accumulate(len(row.tokens) - n for row, n in zip(rows, shared, strict=True))]
    bounds = [0, *itertools.accumulate(map(len, units))]  # a cut falls only between units
    sizes = [new[bound] for bound in bounds]
    start = 0
    while start < len(units):
        base = sizes[start] - shared[bounds[start]]
        end = max(start + 1, bisect.bisect_right(sizes, base + budget) - 1)
        if end < len(units):
            # A cut repeats the prefix that it runs through, so go back to the end of a group if one is near.
            near = (cut for cut in range(start + 1, end) if sizes[cut] - base >= budget / 2)
            end = max((cut for cut in near if shared[bounds[cut]] < shared[bounds[end]] / 2), default=end)
        first, last = bounds[start], bounds[end]
        yield dataclasses.replace(_tree(rows[first:last], [0, *shared[first + 1 : last]], device), unit=unit)
        start = end


def pad(rows: list[Row], budget: int, device: torch.device, unit: int = 1) -> Iterator[MicroBatch]:
    """Batches of rows of similar length, padded on the right, of at most `budget` tokens with padding."""
    units = sorted(_units(rows, unit), key=lambda own: -_longest(own))
    start = 0
    while start < len(units):
        width = _longest(units[start])
        taken = units[start : start + max(budget // (width * unit), 1)]
        taken = [own for own in taken if 2 * _longest(own) >= width]
        part = [row for own in taken for row in own]
        kept = [np.arange(width).clip(max=len(row.tokens) - 1) for row in part]
        tokens = np.stack([row.tokens[places] for row, places in zip(part, kept, strict=True)])
        mask = np.stack([np.arange(width) < len(row.tokens) for row in part]).astype(np.int64)
        inputs = {"attention_mask": _join([mask], device), **_shown(part, kept, tokens, device)}
        sources = _join([i * width + row.sources for i, row in enumerate(part)], device)
        yield dataclasses.replace(_micro_batch(part, kept, inputs | {"use_cache": False}, sources), unit=unit)
        start += len(taken)


def _units(rows: list[Row], unit: int) -> list[list[Row]]:
    return [list(own) for _, own in itertools.groupby(rows, lambda row: row.index // unit)]


def _longest(rows: list[Row]) -> int:
    return max(len(row.tokens) for row in rows)


def _tree(rows: list[Row], shared: list[int], device: torch.device) -> MicroBatch:
    tokens, positions, paths, sources = [], [], [], []
    path = np.empty(0, np.int64)  # where each token of a row lies in the packed input
    size = 0
    for row, common in zip(rows, shared, strict=True):
        if new := len(row.tokens) - common:
            path = np.concatenate([path[:common], np.arange(size, size + new)])
            tokens.append(row.tokens[common:])
            positions.append(np.arange(common, common + new))
            paths.append(path)
            size += new
        sources.append(path[row.sources])
    keys = torch.from_numpy(np.concatenate(paths))
    segments = Segments.from_counts(keys, [*map(len, paths)], [*map(len, tokens)], device)
    attend = functools.partial(attention, segments=segments)
    inputs = packed_inputs(_join(tokens, device), _join(positions, device), attend)
    kept = [slice(common, None) for common in shared]
    if any(row.images for row in rows):
        inputs |= _shown(rows, kept, np.concatenate(tokens)[None], device)
    return _micro_batch(rows, kept, inputs, _join(sources, device))


def _shown(rows: list[Row], kept: list[Any], marked: np.ndarray, device: torch.device) -> dict[str, Any]:
    """The arguments that images change, for the inputs `marked`, which hold the `kept` tokens of each row."""
    tokens, pictures = Pictures.unmark(marked, (image for row in rows for image in row.images))
    inputs: dict[str, Any] = {"input_ids": _join([tokens], device)} | (
        {"pictures": pictures} if pictures else {}
    )
    grids = [grid_positions(row.tokens, row.images) for row in rows]
    if any(grid is not None for grid in grids):
        positions = [
            (np.tile(np.arange(len(row.tokens)), (3, 1)) if grid is None else grid)[:, part]
            for row, grid, part in zip(rows, grids, kept, strict=True)
        ]
        inputs["position_ids"] = _join([np.concatenate(positions, 1).reshape(3, *marked.shape)], device)
    return inputs


def _micro_batch(rows: list[Row], kept: list[Any], inputs: dict[str, Any], sources: Tensor) -> MicroBatch:
    """`kept` indexes the tokens of each row that lie in the inputs."""
    routes = [row.routes[part] for row, part in zip(rows, kept, strict=True) if row.routes is not None]
    return MicroBatch(
        [row.index for row in rows],
        inputs,
        sources,
        lengths=tuple(len(row.sources) for row in rows),
        routes=_join(routes, sources.device) if routes else None,
    )


def _common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _join(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device, non_blocking=True)
