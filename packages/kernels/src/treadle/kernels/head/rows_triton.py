"""The passes of `rows`, in Triton, for CUDA and for Ascend. One program takes one contiguous row."""
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.head import rows
from treadle.kernels.head.rows import Scaling

# Ascend holds every temporary of a block in 192 KiB on the chip, and has no warps.
LAUNCH = {"cuda": {"BLOCK": 4096, "num_warps": 8}, "npu": {"BLOCK": 2048}}
LOWEST = tl.constexpr(rows.LOWEST)


def moments(raw: Tensor, bias: Tensor | None, scaling: Scaling) -> Tensor:
    out = raw.new_empty(len(raw), 4, dtype=torch.float32)
    _launch(moments_kernel, raw, bias, scaling, out)
    return out


def to_gradient(raw: Tensor, bias: Tensor | None, scaling: Scaling, terms: Tensor) -> None:
    _launch(gradient_kernel, raw, bias, scaling, terms)


def _launch(
    kernel: triton.JITFunction, raw: Tensor, bias: Tensor | None, scaling: Scaling, table: Tensor
) -> None:
    if len(raw) == 0:
        return
    options = {"BIASED": bias is not None, "CAPPED": scaling.squash != 0, **LAUNCH[raw.device.type]}
    # Triton launches on the current device, which need not be the tensors'.
    with torch.accelerator.device_index(raw.device.index):
        kernel[(len(raw),)](raw, table if bias is None else bias, table, raw.shape[1], *scaling, **options)


@triton.jit
def _tanh(x):
    """Built from exp, which every back end has. Near zero the quotient cancels, so a series takes over."""
    square = x * x
    series = 1.0 + square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315 + square * (62.0 / 2835))))
    return tl.where(square < 0.0625, x * series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def _floored(x):
    """Keeps NaN, as `tl.maximum` does not."""
    return tl.where(x < LOWEST, LOWEST, x)


@triton.jit
def _scores(raw, bias, columns, width, squash, BIASED: tl.constexpr, CAPPED: tl.constexpr):
    inside = columns < width
    scores = tl.load(raw + columns, mask=inside, other=0.0).to(tl.float32)
    if BIASED:
        scores += tl.load(bias + columns, mask=inside, other=0.0)
    if CAPPED:
        scores = _tanh(scores * squash)
    return tl.where(inside, scores, float("-inf"))


@triton.jit
def moments_kernel(
    raw, bias, out, width, squash, gain, BIASED: tl.constexpr, CAPPED: tl.constexpr, BLOCK: tl.constexpr
):
    """Reads the row once: the sums so far are rescaled whenever the peak rises, as in `rows.merge`."""
    row = tl.program_id(0).to(tl.int64)
    peak = tl.full([], LOWEST, tl.float32)
    mass = tl.zeros([BLOCK], tl.float32)
    weighted = tl.zeros([BLOCK], tl.float32)
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        scores = _scores(raw + row * width, bias, start + tl.arange(0, BLOCK), width, squash, BIASED, CAPPED)
        higher = tl.maximum(peak, tl.max(scores, 0))
        drop = _floored((peak - higher) * gain)
        share = tl.exp(drop)
        gap = _floored((scores - higher) * gain)
        p = tl.exp(gap)
        weighted = share * weighted + share * drop * mass + p * gap
        mass = share * mass + p
        squares = share * share * squares + p * p
        peak = higher
    tl.store(out + row * 4, peak)
    tl.store(out + row * 4 + 1, tl.sum(mass, 0))
    tl.store(out + row * 4 + 2, tl.sum(weighted, 0))
    tl.store(out + row * 4 + 3, tl.sum(squares, 0))


@triton.jit
def gradient_kernel(
    raw, bias, terms, width, squash, gain, BIASED: tl.constexpr, CAPPED: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    peak = tl.load(terms + row * 5)
    log_mass = tl.load(terms + row * 5 + 1)
    a = tl.load(terms + row * 5 + 2) * gain
    b = tl.load(terms + row * 5 + 3) * gain
    c = tl.load(terms + row * 5 + 4) * gain
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = _scores(raw + row * width, bias, columns, width, squash, BIASED, CAPPED)
        logp = _floored((scores - peak) * gain - log_mass)
        p = tl.exp(logp)
        grad = p * (a + c * p) + p * logp * b
        if CAPPED:
            grad *= squash * (1.0 - scores * scores)
        tl.store(raw + row * width + columns, grad.to(raw.dtype.element_ty), mask=columns < width)
