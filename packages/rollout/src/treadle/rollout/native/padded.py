"""Decodes any model on transformers' own layers and cache."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treadle.engines.models import agree, probe_tokens, routers_of
from treadle.protocol import Request
from treadle.rollout.job import Job
from treadle.rollout.native.recurrence import step_in_place

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class PaddedDecoder:
    """Jobs that start together form a cohort: one batch, padded on the left, which only shrinks."""

    def __init__(self, model: PreTrainedModel, cache_tokens: int, pass_tokens: int) -> None:
        self._model = model
        self._cache_tokens = cache_tokens
        self._prompt_tokens = 4 * pass_tokens  # a cohort cannot take its prompts in several passes
        self._cohorts: list[_Cohort] = []
        if model.device.type == "cpu":
            step_in_place(model, lambda: _decodes_rightly(model, lengths=(5, 5)))
        self._cached = _decodes_rightly(model, lengths=(5, 5))
        self._pads = self._cached and _decodes_rightly(model, lengths=(2, 11))

    def reset(self, *, free: bool = False) -> None:
        self._cohorts = []

    def step(self, jobs: Sequence[Job]) -> tuple[list[Job], Tensor]:
        unfinished = set(jobs)
        self._cohorts = [cohort for cohort in self._cohorts if cohort.keep(unfinished)]
        running = {job for cohort in self._cohorts for job in cohort.jobs}
        waiting = [job for job in jobs if job not in running]
        # Each cohort costs a pass, so a new one must be worth it.
        if not self._cohorts or (self._pads and 2 * len(waiting) >= len(running)):
            room = self._cache_tokens - sum(_reserved(cohort.jobs, cohort.width) for cohort in self._cohorts)
            if chosen := self._choose(waiting, room):
                self._cohorts.append(_Cohort(self._model, chosen, cached=self._cached))
        logits = torch.cat([cohort.advance() for cohort in self._cohorts])
        return [job for cohort in self._cohorts for job in cohort.jobs], logits

    def _choose(self, waiting: list[Job], room: int) -> list[Job]:
        chosen: list[Job] = []
        prompts, width = set(), 0
        for job in waiting:
            if chosen and not self._pads and len(job.tokens) != width:
                continue
            prompts.add(tuple(job.tokens))
            width = max(width, len(job.tokens))
            if _reserved([*chosen, job], width) > room or (
                chosen and len(prompts) * width > self._prompt_tokens
            ):
                break
            chosen.append(job)
        return chosen


def _reserved(jobs: list[Job], width: int) -> int:
    """The most tokens that a cohort's cache can come to hold."""
    return len(jobs) * (width + max(job.limit - len(job.tokens) for job in jobs))


class _Cohort:
    def __init__(self, model: PreTrainedModel, jobs: list[Job], *, cached: bool) -> None:
        self.jobs = jobs
        self._model = model
        self._cached = cached
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), "past_key_values")
        self._cache: Any = None
        self._tokens = self._mask = torch.empty(0, 0)

    @property
    def width(self) -> int:
        return self._tokens.shape[1]

    def keep(self, unfinished: set[Job]) -> bool:
        """Drops the other jobs, and says whether any is left."""
        rows = [row for row, job in enumerate(self.jobs) if job in unfinished]
        if 0 < len(rows) < len(self.jobs):
            self._select(rows)
        self.jobs = [self.jobs[row] for row in rows]
        return bool(rows)

    def advance(self) -> Tensor:
        """The logits of each job's next token."""
        device = self._model.device
        if self._cache is not None:
            new = torch.tensor([job.tokens[-1:] for job in self.jobs], device=device)
            self._tokens = torch.cat([self._tokens, new], 1)
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
            return self._noting_routes(range(len(self.jobs)))
        from treadle.rollout.native.growing import grow_in_place  # slow to import

        # Equal prompts are computed once, and the cache is then copied for each job.
        prompts: dict[tuple[int, ...], int] = {}
        rows = [prompts.setdefault(tuple(job.tokens), len(prompts)) for job in self.jobs]
        width = max(map(len, prompts))
        self._tokens = torch.tensor([p[:1] * (width - len(p)) + p for p in prompts], device=device)
        self._mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        logits = self._noting_routes(rows)
        self._select(rows)
        grow_in_place(self._cache)
        return logits[rows]

    def _noting_routes(self, rows: Sequence[int]) -> Tensor:
        """`_forward`, where `rows` are those of the jobs."""
        routers = routers_of(self._model)
        if routers is None or not any(job.sampling.router_replay for job in self.jobs):
            return self._forward()
        with routers.watching() as seen:
            logits = self._forward()
            routes = routers.routes(seen).unflatten(0, (len(logits), -1)).cpu().numpy()
        for job, row in zip(self.jobs, rows, strict=True):
            if job.sampling.router_replay:
                job.note_routes(routes[row])
        return logits

    def _forward(self) -> Tensor:
        if not self._cached:
            return self._model(input_ids=self._tokens, use_cache=False).logits[:, -1]
        first = self._cache is None
        optional = {"position_ids": (self._mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 1}
        inputs = self._model.prepare_inputs_for_generation(
            self._tokens,
            attention_mask=self._mask,
            use_cache=True,
            is_first_iteration=first,
            next_sequence_length=None if first else 1,
            **{self._cache_name: self._cache},
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        output = self._model(**inputs)
        self._cache = output[self._cache_name]
        return output.logits[:, -1]

    def _select(self, rows: list[int]) -> None:
        self._tokens, self._mask = self._tokens[rows], self._mask[rows]
        if self._cache is not None:
            self._cache.reorder_cache(torch.tensor(rows, device=self._mask.device))


@torch.inference_mode()
def _decodes_rightly(model: PreTrainedModel, lengths: tuple[int, int]) -> bool:
    """Whether a cached cohort, with prompts of these lengths, gives the logits of plain passes."""
    tokens = probe_tokens(model, 16).tolist()
    prompts = [tokens[: lengths[0]], tokens[-lengths[1] :], tokens[: lengths[0]]]
    jobs = [Job(Request(prompt), limit=16) for prompt in prompts]
    try:
        cohort = _Cohort(model, jobs, cached=True)
        for step in range(3):
            cohort.keep(set(jobs[step // 2 :]))
            for row, (job, logits) in enumerate(zip(cohort.jobs, cohort.advance(), strict=True)):
                plain = model(input_ids=torch.tensor([job.tokens], device=model.device), use_cache=False)
                if not agree(logits, plain.logits[0, -1], model.dtype):
                    return False
                job.append(tokens[step + row], 0.0, 0)
    except Exception as error:  # models fail in every way on inputs that they were not written for
        logger.info("%s cannot decode prompts of the lengths %s: %r", type(model).__name__, lengths, error)
        return False
    return True
