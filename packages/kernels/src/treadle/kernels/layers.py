"""The element-wise layers of a transformer block: one C++ pass on the CPU, plain PyTorch elsewhere."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle.kernels import native, replay

_NORM_BLOCK = 64  # rows in one partial sum of the weight's gradient


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Llama's norm over the last dimension: weight * x / sqrt(mean(x^2) + eps)."""
    if not (native.takes(x, weight) and weight.ndim == 1 and x.shape[-1] == weight.numel()):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(x, weight, eps)
    return _run("rms_norm_", (x, weight), 1, eps)[0]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up. The two halves of one product are read in place."""
    if not (native.takes(gate, up) and gate.shape == up.shape):
        return F.silu(gate) * up
    if torch.is_grad_enabled():
        return _Swiglu.apply(gate, up)
    return _run("swiglu_", (gate, up), 1)[0]


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding: `x * cos + (-x2, x1) * sin`, where `x1` and `x2` are the halves of a head.

    Args:
        x: `[..., heads, size]`.
        cos, sin: `[..., size]`.
    """
    fits = cos.shape == sin.shape == (*x.shape[:-2], x.shape[-1]) and x.shape[-1] % 2 == 0
    constant = not (cos.requires_grad or sin.requires_grad)
    if not (fits and constant and native.takes(x, cos) and native.takes(x, sin)):
        low, high = x.chunk(2, -1)
        return x * cos.unsqueeze(-2) + torch.cat([-high, low], -1) * sin.unsqueeze(-2)
    return _Rotary.apply(x, cos, sin) if torch.is_grad_enabled() else _rotate(x, cos, sin, transpose=False)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, *, transpose: bool) -> Tensor:
    x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
    y, (heads, size) = torch.empty_like(x), x.shape[-2:]
    function = getattr(native.extension(), "rotate_" + native.TYPE_NAMES[x.dtype])
    addresses = x.data_ptr(), cos.data_ptr(), sin.data_ptr(), y.data_ptr()
    replay.call(function, *addresses, transpose, cos.numel() // size, heads, size, torch.get_num_threads())
    return y


def _run(kernel: str, inputs: tuple[Tensor, ...], count: int, *options: float) -> list[Tensor]:
    """Calls a kernel that writes `count` contiguous outputs shaped as its first input."""
    first = inputs[0]
    width = first.shape[-1]
    rows = first.numel() // width
    arguments: list[Any] = []
    copies = []  # alive until the kernel returns
    for x in inputs:
        if x.is_contiguous():
            stride = width
        elif x.ndim > 1 and x.shape[-2] == rows and x.stride(-1) == 1:  # a reshape costs more than the kernel
            stride = x.stride(-2)
        else:
            x = x.reshape(-1, width)
            x = x if x.stride(1) == 1 else x.contiguous()
            copies.append(x)
            stride = x.stride(0)
        arguments.append((x.data_ptr(), stride))
    outputs = [torch.empty_like(first, memory_format=torch.contiguous_format) for _ in range(count)]
    arguments += [y.data_ptr() for y in outputs]
    function = getattr(native.extension(), kernel + native.TYPE_NAMES[first.dtype])
    replay.call(function, *arguments, *options, rows, width, torch.get_num_threads())
    return outputs


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _run("rms_norm_", (x, weight), 1, eps)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        blocks = -(-x.shape[:-1].numel() // _NORM_BLOCK)
        sums = x.new_zeros(blocks, len(weight), dtype=torch.float32) if ctx.needs_input_grad[1] else None
        address = 0 if sums is None else sums.data_ptr()
        (d_x,) = _run("rms_norm_backward_", (x, weight, grad), 1, address, _NORM_BLOCK, ctx.eps)
        return d_x, None if sums is None else sums.sum(0), None


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _run("swiglu_", (gate, up), 1)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(_run("swiglu_backward_", (*ctx.saved_tensors, grad), 2))


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, transpose=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, transpose=True), None, None
