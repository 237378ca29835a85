"""Decodes on treadle's attention, from a KV cache that holds each shared prefix once."""

from __future__ import annotations

import contextlib
import itertools
import mmap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from treadle.engines.models import Pictures, packed_inputs, routers_of
from treadle.kernels import Segments, attention
from treadle.rollout.job import Job
from treadle.rollout.native.graphs import CpuGraphs, DecodeGraphs
from treadle.rollout.native.scheduler import Pass, Scheduler

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class PagedDecoder:
    """Prompts and single new tokens run together in one pass, so jobs join and leave at any step."""

    def __init__(
        self, model: PreTrainedModel, cache_tokens: int, pass_tokens: int, *, compiled: bool
    ) -> None:
        self._model = model
        self._device = model.device
        # A recording on the CPU cannot see into compiled code.
        graphs = CpuGraphs if self._device.type == "cpu" and not compiled else DecodeGraphs
        self._graphs = graphs(self._logits, self._device)
        self._cache_tokens = cache_tokens
        self._pass_tokens = pass_tokens
        self._cache: list[tuple[Tensor, Tensor]] = []  # for each call of attention: [slots, heads, size]
        self._routers = routers_of(model)
        self._routes: Tensor | None = None  # the experts of each slot's token: [slots, layers, k]
        self.reset(free=True)

    def reset(self, *, free: bool = False) -> None:
        self._scheduler = Scheduler(self._cache_tokens, self._pass_tokens)
        if free:
            self._cache.clear()
            self._routes = None
            self._graphs.clear()

    def step(self, jobs: Sequence[Job]) -> tuple[list[Job], Tensor]:
        plan = self._scheduler.plan(jobs)
        shown = self._show_images(jobs, plan) if any(job.images for job in jobs) else {}
        if shown or (logits := self._graphs.run(plan)) is None:
            logits = self._run(plan, shown)
        if self._routes is not None:
            _note_routes(self._routes, jobs, plan)
        return plan.ready, logits

    def _show_images(self, jobs: Sequence[Job], plan: Pass) -> dict[str, Any]:
        """Gives `plan` plain ids and the model's positions. Returns what else a pass with pictures needs."""
        positions = np.tile(plan.positions, (3, 1))
        for job, count, end in zip(jobs, plan.counts, itertools.accumulate(plan.counts), strict=False):
            if job.positions is not None:
                positions[:, end - count : end] = job.positions[:, plan.positions[end - count : end]]
        tokens, pictures = Pictures.unmark(np.array(plan.tokens), (x for job in jobs for x in job.images))
        plan.tokens, plan.positions = tokens.tolist(), positions[0].tolist()  # the axes agree on text
        shown: dict[str, Any] = {"pictures": pictures} if pictures else {}
        if pictures and pictures.images[0].columns:
            shown["position_ids"] = torch.from_numpy(positions[:, None]).to(self._device)
        return shown

    def _run(self, plan: Pass, shown: dict[str, Any]) -> Tensor:
        columns = torch.tensor([plan.tokens, plan.positions, plan.writes]).to(self._device, non_blocking=True)
        keys = torch.frombuffer(bytearray().join(plan.paths), dtype=torch.int32)
        segments = Segments.from_counts(keys, [*map(len, plan.paths)], plan.counts, self._device)
        lasts = torch.tensor(plan.lasts, dtype=torch.long).to(self._device, non_blocking=True)
        return self._logits(columns, segments, lasts, **shown)

    def _logits(self, columns: Tensor, segments: Segments, lasts: Tensor, **shown: Any) -> Tensor:
        tokens, positions, writes = columns
        calls = itertools.count()

        def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            if (call := next(calls)) == len(self._cache):
                slots = self._cache_tokens + 1
                self._cache.append((_empty(slots, k), _empty(slots, v)))
            keys, values = self._cache[call]
            return attention(
                q, keys.index_copy_(0, writes, k), values.index_copy_(0, writes, v), segments, **options
            )

        inputs = packed_inputs(tokens, positions, attend) | {"logits_to_keep": lasts, **shown}
        if self._routers is None:
            return self._model(**inputs).logits[0]
        with self._routers.watching() as seen:
            logits, routes = self._model(**inputs).logits[0], self._routers.routes(seen)
        if self._routes is None:
            self._routes = _empty(self._cache_tokens + 1, routes)
        self._routes.index_copy_(0, writes, routes)
        return logits


def _note_routes(table: Tensor, jobs: Sequence[Job], plan: Pass) -> None:
    """They are read from the slots, since another job may have computed the prefix."""
    new = {
        job: path[job.routed :]
        for job, path in zip(jobs, plan.paths, strict=False)
        if job.sampling.router_replay and job.routed < len(path) == len(job.tokens)
    }
    if new:
        slots = torch.frombuffer(bytearray().join(new.values()), dtype=torch.int32).to(table.device)
        for job, routes in zip(new, table[slots].cpu().split([*map(len, new.values())]), strict=True):
            job.note_routes(routes.numpy())


def _empty(slots: int, like: Tensor) -> Tensor:
    """On the CPU it is a mapping of its own, so a slot takes no memory until it is written."""
    if not like.is_cpu:
        return like.new_empty(slots, *like.shape[1:])
    memory = mmap.mmap(-1, slots * like[0].nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # where there are huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)  # a job's slots are scattered, so each would miss the TLB
    return torch.frombuffer(memory, dtype=like.dtype).view(slots, *like.shape[1:])
