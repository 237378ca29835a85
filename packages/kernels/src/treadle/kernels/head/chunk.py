"""The logits of a few tokens: their products, their statistics and their gradient."""

import importlib.util
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels import native
from treadle.kernels.head import memory, rows, rows_cpu
from treadle.kernels.head.gradients import Gradients
from treadle.kernels.head.spec import Head

CPU_CHUNK_BYTES = 256 << 20
ACCELERATOR_CHUNK_BYTES = 1 << 30
MAX_CHUNK_TOKENS = 1 << 15  # Ascend launches at most 65,535 programs
CPU_TILE = 4096  # ids in one product; an accelerator takes them all at once


class Summary(NamedTuple):
    """All that the loss and the backward pass need to know of each token's logits."""

    logp: Tensor  # [tokens, k + top_k]
    entropy: Tensor  # [tokens]
    sum_squares: Tensor  # [tokens]
    ids: Tensor  # [tokens, k + top_k]: those asked for, then the likeliest
    normalizer: Tensor  # [tokens, 2]: the first two of the `terms` of `rows.gradient`


def local_vocab(hidden: Tensor, head: Head) -> int:
    """The number of ids whose logits this rank computes."""
    return hidden.shape[1] if head.weight is None else len(head.weight)


def capacity(hidden: Tensor, head: Head) -> int:
    """The most tokens in a chunk. It is the same on every rank, also where the split is uneven."""
    split = head.split
    vocab = math.ceil(split.vocab_size / split.group.size()) if split else local_vocab(hidden, head)
    budget = CPU_CHUNK_BYTES if hidden.is_cpu else ACCELERATOR_CHUNK_BYTES
    return min(max(1, budget // (vocab * hidden.element_size())), MAX_CHUNK_TOKENS)


def borrow_buffer(hidden: Tensor, head: Head) -> AbstractContextManager[Tensor]:
    """Room for the largest chunk of `hidden`."""
    return memory.borrow(hidden, min(len(hidden), capacity(hidden, head)) * local_vocab(hidden, head))


class Chunk:
    """Raw products in one flat buffer, as contiguous `[tokens, ids]` tiles across the vocabulary.

    A tile is merged with the others just as one rank's part of the vocabulary is.
    """

    @torch.no_grad()
    def __init__(self, hidden: Tensor, head: Head, tokens: slice, buffer: Tensor) -> None:
        hidden = hidden[tokens]
        self.hidden, self.split, self.tokens, self.buffer = hidden, head.split, tokens, buffer
        self.vocab = local_vocab(hidden, head)
        self.first_id = head.split.first_id if head.split else 0
        self.width = CPU_TILE if hidden.is_cpu else self.vocab
        self.bias = None if head.bias is None else head.bias.float().contiguous()
        squash = head.scale / head.softcap if head.softcap else 0.0
        self.scaling = rows.Scaling(squash, (head.softcap or head.scale) / head.temperature)
        self.passes = _passes(hidden)
        for columns, tile, _ in self._tiles():
            if head.weight is None:
                tile.copy_(hidden[:, columns])
            else:
                torch.mm(hidden, head.weight[columns].T, out=tile)

    @torch.no_grad()
    def summarize(self, ids: Tensor, top_k: int) -> Summary:
        """The statistics at `ids`, `[tokens, k]`, and at the `top_k` likeliest ids."""
        parts = [self.passes.moments(tile, bias, self.scaling) for _, tile, bias in self._tiles()]
        ranks = self._from_all_ranks(rows.merge(torch.stack(parts), self.scaling))
        peak, mass, weighted, squares = rows.merge(ranks, self.scaling).unbind(1)
        if top_k:
            ids = torch.cat([ids, self._likeliest(top_k)], 1)
        _, owned, scores = self._look_up(ids)
        scores = self._from_all_ranks(scores.where(owned, 0)).sum(0)
        log_mass = mass.log()
        logp = (scores - peak[:, None]) * self.scaling.gain - log_mass[:, None]
        normalizer = torch.stack([peak, log_mass], 1)
        return Summary(logp, log_mass - weighted / mass, squares / mass.square(), ids, normalizer)

    @torch.no_grad()
    def backward(self, summary: Summary, grads: list[Tensor], into: Gradients) -> None:
        """Turns the buffer into its gradient, given those of the summary's first three fields.

        d logp_i / d logit = [it is id i] - p
        d entropy / d logit = -p (log p + entropy)
        d sum_squares / d logit = 2 p (p - sum_squares)
        """
        d_logp, d_entropy, d_squares = grads
        a = -d_logp.sum(1) - d_entropy * summary.entropy - 2 * d_squares * summary.sum_squares
        terms = torch.cat([summary.normalizer, torch.stack([a, -d_entropy, 2 * d_squares], 1)], 1)
        # At the chosen ids 1 - p cancels, so they are computed whole in float32 and rounded once.
        places, owned, scores = self._look_up(summary.ids)
        direct = _sum_repeats(d_logp.where(owned, 0), places)
        chosen = rows.gradient(scores, self.scaling, terms, direct)
        for _, tile, bias in self._tiles():
            self.passes.to_gradient(tile, bias, self.scaling, terms)
        self.buffer[places] = chosen.to(self.buffer.dtype)
        into.add(self.hidden, self.tokens, [(columns, tile) for columns, tile, _ in self._tiles()])

    def _tiles(self) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Each tile's columns, raw products and bias."""
        count = len(self.hidden)
        for start in range(0, self.vocab, self.width):
            end = min(start + self.width, self.vocab)
            tile = self.buffer[start * count : end * count].view(count, end - start)
            yield slice(start, end), tile, None if self.bias is None else self.bias[start:end]

    def _look_up(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each id's place in the buffer, whether it is this rank's (else a neighbour's), and its score."""
        columns = (ids - self.first_id).clamp(0, self.vocab - 1)
        start = columns - columns % self.width
        row = torch.arange(len(ids), device=ids.device)[:, None]
        places = start * len(ids) + row * (self.vocab - start).clamp(max=self.width) + columns - start
        bias = None if self.bias is None else self.bias[columns]
        return places, columns + self.first_id == ids, rows.score(self.buffer[places], bias, self.scaling)

    def _likeliest(self, k: int) -> Tensor:
        values, ids = [], []
        for columns, tile, bias in self._tiles():
            best = (tile if bias is None else tile + bias).topk(min(k, tile.shape[1]))
            values.append(best.values.float().clamp(min=rows.LOWEST))
            ids.append(best.indices + (self.first_id + columns.start))
        # The padding lets a rank with fewer than k ids send as many as the others.
        best = F.pad(torch.cat(values, 1), (0, k), value=-math.inf).topk(k)
        best_ids = F.pad(torch.cat(ids, 1), (0, k)).gather(1, best.indices)
        all_values, all_ids = (torch.cat([*self._from_all_ranks(x)], 1) for x in (best.values, best_ids))
        return all_ids.gather(1, all_values.topk(k).indices)

    def _from_all_ranks(self, part: Tensor) -> Tensor:
        """`[ranks, *part.shape]`."""
        if self.split is None:
            return part[None]
        parts = part.new_empty(self.split.group.size(), *part.shape)
        dist.all_gather(list(parts), part.contiguous(), self.split.group)
        return parts


def _passes(like: Tensor) -> ModuleType:
    """The fastest implementation of `rows` for this device and type."""
    if like.is_cpu and like.dtype in native.TYPE_NAMES and native.extension():
        return rows_cpu
    if like.device.type in ("cuda", "npu") and importlib.util.find_spec("triton"):
        return importlib.import_module("treadle.kernels.head.rows_triton")
    return rows


def _sum_repeats(values: Tensor, keys: Tensor) -> Tensor:
    """Replaces each value by the sum of those in its row that have the same key."""
    if keys.shape[1] == 1:
        return values
    slots = torch.searchsorted(keys.sort(1).values, keys.contiguous())
    return torch.zeros_like(values).scatter_add_(1, slots, values).gather(1, slots)
