"""Replays recorded decode steps, which spares each step a thousand calls from Python."""

import functools
import itertools
import logging
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.kernels import Segments, record
from treadle.rollout.native.scheduler import Pass
from treadle.rollout.native.slots import SCRATCH

logger = logging.getLogger(__name__)

_FIRST_KEYS = 2**22  # the buffer of slots grows from here, at the price of capturing again
_PATIENCE = 2  # steps that no graph serves, before the CPU records one
_CPU_ROWS = 64  # with more, the Python is a small part of a step

Step = Callable[[], Tensor]
Replay = Callable[[int], Tensor]  # gives so many rows
# Runs a step, and returns its result and what replays it, or None if the step cannot be recorded.
Capture = Callable[[Step], tuple[Tensor, Replay | None]]


def bucket(rows: int) -> int:
    """The size of the graph that serves `rows`: a power of two up to 32, then a multiple of 32."""
    return 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 32) * 32


class DecodeGraphs:
    """A graph reads fixed addresses, so each pass is copied into buffers that the graphs share."""

    def __init__(self, logits: Callable[[Tensor, Segments, Tensor], Tensor], device: torch.device) -> None:
        self._logits = logits
        self._capture = self._new_capture(device)
        self._keys = torch.empty(0, dtype=torch.int32, device=device)
        self._graphs: dict[int, tuple[Tensor, Replay]] = {}

    def clear(self) -> None:
        """Frees the graphs, and with them their pool. A model that allowed none is not tried again."""
        self._graphs.clear()
        self._capture = self._capture and self._new_capture(self._keys.device)
        self._keys = self._keys.new_empty(0)

    def run(self, plan: Pass) -> Tensor | None:
        """The logits, until the next call; None unless a graph serves, which takes one token a job."""
        rows = len(plan.tokens)
        if self._capture is None or rows != len(plan.ready) or (size := self._size(rows)) is None:
            return None
        # The rows that fill the bucket write to the scratch slot, and attend to it alone.
        spare = [SCRATCH] * (size - rows)
        paths = [*plan.paths, array("i", spare)]
        keys = torch.frombuffer(bytearray().join(paths), dtype=torch.int32)
        if len(keys) > len(self._keys):
            self.clear()
            self._keys = self._keys.new_zeros(max(4 * len(keys), _FIRST_KEYS))
        self._keys[: len(keys)].copy_(keys, non_blocking=True)

        ends = itertools.accumulate([*map(len, plan.paths), *[1] * len(spare)])
        table = torch.tensor([plan.tokens + spare, plan.positions + spare, plan.writes + spare, [*ends]])
        if size in self._graphs:
            self._graphs[size][0].copy_(table, non_blocking=True)
            return self._graphs[size][1](rows)
        static = table.to(self._keys.device)
        logits, replay = self._capture(functools.partial(self._step, static))
        if replay:
            self._graphs[size] = (static, replay)
        else:
            self._capture = None
        return logits[:rows]

    def _new_capture(self, device: torch.device) -> Capture | None:
        """The graphs of one capture share their memory, since only one runs at a time."""
        if device.type != "cuda":
            return None
        return functools.partial(_capture, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device))

    def _size(self, rows: int) -> int | None:
        return bucket(rows)

    def _step(self, table: Tensor) -> Tensor:
        counting = torch.arange(table.shape[1] + 1, device=table.device)
        key_offsets = torch.nn.functional.pad(table[3], (1, 0)).int()
        segments = Segments(counting.int(), key_offsets, self._keys, max_queries=1, max_keys=len(self._keys))
        return self._logits(table[:3], segments, counting[:-1])


class CpuGraphs(DecodeGraphs):
    """Holds one graph, which keeps all that a step computes. The products skip its spare rows."""

    _missed = 0

    def clear(self) -> None:
        super().clear()
        self._missed = 0

    def _new_capture(self, device: torch.device) -> Capture:
        return record

    def _size(self, rows: int) -> int | None:
        size = next((size for size in self._graphs if rows <= size <= max(4 * rows, 8)), None)
        self._missed = 0 if size else self._missed + 1
        if self._missed > _PATIENCE and rows <= _CPU_ROWS:
            self._graphs.clear()
            self._missed, size = 0, -(-rows // 8) * 8
        return size


def _capture(pool: Any, stream: torch.cuda.Stream, step: Step) -> tuple[Tensor, Replay | None]:
    # A step writes the same keys and values each time, so it can be rehearsed. The first run compiles.
    # The second finds out whether the model waits for the device, which would break off a capture.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        rehearsed = step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        except RuntimeError as error:
            logger.warning("Decoding without CUDA graphs, which this model does not allow: %s", error)
            return rehearsed, None
        finally:
            torch.cuda.set_sync_debug_mode("default")
            stream.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        logits = step()

    def replay(rows: int) -> Tensor:
        graph.replay()
        return logits[:rows]

    return replay(len(logits)), replay
