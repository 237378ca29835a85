"""The head's two entry points, which walk the tokens chunk by chunk."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle.kernels.head import chunk
from treadle.kernels.head.chunk import Chunk, Summary
from treadle.kernels.head.gradients import Gradients
from treadle.kernels.head.spec import Head, TokenStats


def token_stats(
    hidden: Tensor, head: Head, ids: Tensor, *, top_k: int = 0, sum_squares: bool = False
) -> TokenStats:
    """The log-probs of `ids` and the entropy. Differentiable: the backward pass computes the logits again.

    Args:
        hidden: `[tokens, hidden]`, or the raw logits `[tokens, vocab]` for a head with no weight.
        ids: `[tokens]` or `[tokens, k]`.
        top_k: also give this many of the likeliest ids, with their log-probs.
        sum_squares: also give the sum of squared probabilities.
    """
    hidden, table = _checked(hidden, head, ids, top_k)
    summary = Summary(*_Recomputed.apply(hidden, head.weight, head.bias, head, table, top_k))
    return _stats(summary, ids, top_k, sum_squares)


def head_loss(
    hidden: Tensor,
    head: Head,
    ids: Tensor,
    loss: Callable[[int, int, TokenStats], Tensor],
    offsets: Sequence[int],
    *,
    top_k: int = 0,
    sum_squares: bool = False,
) -> Tensor:
    """The sum of `loss` over all units, at three matrix products where `token_stats` takes four.

    Each chunk's loss is differentiated while its logits are still there, and the result's backward pass
    hands the stored gradients over. Only a unit longer than a chunk has its logits computed twice.

    Args:
        loss: `loss(first, end, stats)` is the scalar loss of units `first` to `end - 1`, and `stats`
            covers their tokens. Each unit is in exactly one call, and the calls come in order.
        offsets: from 0 to the number of tokens; unit `u` is the tokens `offsets[u]:offsets[u + 1]`.
    """
    hidden, table = _checked(hidden, head, ids, top_k)
    if not offsets or offsets[0] != 0 or offsets[-1] != len(ids) or list(offsets) != sorted(offsets):
        raise ValueError(f"The offsets must rise from 0 to the number of tokens ({len(ids)}).")
    inputs = (hidden, head.weight, head.bias)
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs]
    capacity = chunk.capacity(hidden, head)
    gradients = Gradients(hidden, head, wanted, one_chunk=len(ids) <= capacity)
    losses = []

    def evaluate(first: int, end: int, summary: Summary) -> list[Tensor] | None:
        """Records the loss, and gives its gradient for the summary unless there is none."""
        leaves = [x.requires_grad_(any(wanted)) for x in summary[:3]]
        losses.append(loss(first, end, _stats(summary, ids, top_k, sum_squares)))
        if not (any(wanted) and losses[-1].requires_grad):
            return None
        # The graph stays, so that other tensors that the loss reads get their gradients too.
        return list(torch.autograd.grad(losses[-1], leaves, retain_graph=True, materialize_grads=True))

    with chunk.borrow_buffer(hidden, head) as buffer:
        for first, end in _runs(offsets, capacity):
            tokens = slice(offsets[first], offsets[end])
            if tokens.stop - tokens.start <= capacity:
                logits = Chunk(hidden, head, tokens, buffer)
                summary = logits.summarize(table[tokens], top_k)
                if grads := evaluate(first, end, summary):
                    logits.backward(summary, grads, gradients)
            else:
                summary = _summarize(_chunks(hidden, head, tokens, buffer), table, top_k)
                if grads := evaluate(first, end, summary):
                    _backward(_chunks(hidden, head, tokens, buffer), summary, grads, gradients)
    return sum(losses, _Stored.apply(*inputs, gradients.finish()))


def _checked(hidden: Tensor, head: Head, ids: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The hidden states in the weight's type, and the ids as `[tokens, k]`."""
    if hidden.ndim != 2 or ids.ndim not in (1, 2) or len(ids) != len(hidden) or ids.is_floating_point():
        raise ValueError(
            "The head takes hidden states [tokens, hidden] and integer ids [tokens] or [tokens, k], "
            f"not {list(hidden.shape)} and {ids.dtype} {list(ids.shape)}."
        )
    local = chunk.local_vocab(hidden, head)
    if head.bias is not None and (head.bias.shape != (local,) or head.bias.device != hidden.device):
        raise ValueError(f"The head's bias must have shape [{local}] and be on {hidden.device}.")
    vocab = head.split.vocab_size if head.split else local
    if not 0 <= top_k <= vocab:
        raise ValueError(f"top_k is {top_k}, but the vocabulary has {vocab} ids.")
    if (outside := (ids < 0) | (ids >= vocab)).any():
        raise ValueError(f"Token id {int(ids[outside][0])} is outside the vocabulary of {vocab} ids.")
    table = (ids[:, None] if ids.ndim == 1 else ids).long()
    return hidden if head.weight is None else hidden.to(head.weight.dtype), table


def _stats(summary: Summary, ids: Tensor, top_k: int, sum_squares: bool) -> TokenStats:
    k = summary.ids.shape[1] - top_k
    return TokenStats(
        logp=summary.logp[:, 0] if ids.ndim == 1 else summary.logp[:, :k],
        entropy=summary.entropy,
        top_ids=summary.ids[:, k:] if top_k else None,
        top_logp=summary.logp[:, k:] if top_k else None,
        sum_squares=summary.sum_squares if sum_squares else None,
    )


def _runs(offsets: Sequence[int], capacity: int) -> Iterator[tuple[int, int]]:
    """Runs of consecutive units, `(first, end)`, that fit a chunk or else are a single unit."""
    first = 0
    while first < len(offsets) - 1:
        end = max(first + 1, bisect.bisect_right(offsets, offsets[first] + capacity) - 1)
        yield first, end
        first = end


def _chunks(hidden: Tensor, head: Head, tokens: slice, buffer: Tensor) -> Iterator[Chunk]:
    """Cuts `tokens` evenly into one chunk or more. Each overwrites the one before."""
    length = tokens.stop - tokens.start
    count = max(1, -(-length // chunk.capacity(hidden, head)))
    for start, end in itertools.pairwise(tokens.start + length * i // count for i in range(count + 1)):
        yield Chunk(hidden, head, slice(start, end), buffer)


def _summarize(chunks: Iterator[Chunk], table: Tensor, top_k: int) -> Summary:
    parts = [logits.summarize(table[logits.tokens], top_k) for logits in chunks]
    return Summary(*map(torch.cat, zip(*parts, strict=True)))


def _backward(chunks: Iterator[Chunk], summary: Summary, grads: Sequence[Tensor], into: Gradients) -> None:
    part = slice(0, 0)
    for logits in chunks:
        part = slice(part.stop, part.stop + len(logits.hidden))
        logits.backward(Summary(*(x[part] for x in summary)), [x[part] for x in grads], into)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        head: Head,
        table: Tensor,
        k: int,
    ) -> tuple[Tensor, ...]:
        with chunk.borrow_buffer(hidden, head) as buffer:
            summary = _summarize(_chunks(hidden, head, slice(0, len(hidden)), buffer), table, k)
        ctx.head = dataclasses.replace(head, weight=None, bias=None)
        ctx.save_for_backward(hidden, weight, bias, *summary)
        ctx.mark_non_differentiable(summary.ids, summary.normalizer)
        return tuple(summary)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, *summary = ctx.saved_tensors
        head = dataclasses.replace(ctx.head, weight=weight, bias=bias)
        one_chunk = len(hidden) <= chunk.capacity(hidden, head)
        gradients = Gradients(hidden, head, ctx.needs_input_grad, one_chunk=one_chunk)
        with chunk.borrow_buffer(hidden, head) as buffer:
            chunks = _chunks(hidden, head, slice(0, len(hidden)), buffer)
            _backward(chunks, Summary(*summary), grads[:3], gradients)
        return *gradients.finish(), None, None, None


class _Stored(torch.autograd.Function):
    """A zero whose gradients for the hidden states, the weight and the bias are known already."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _weight: Any, _bias: Any, grads: Any) -> Tensor:
        ctx.grads = grads
        return hidden.new_zeros((), dtype=torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        # With no other reference to a gradient, autograd takes it as `.grad` without a copy.
        grads, ctx.grads = ctx.grads, None
        if grads is None:
            raise RuntimeError("The result of head_loss can be differentiated only once.")
        return *(None if x is None else x.mul_(factor) for x in grads), None
