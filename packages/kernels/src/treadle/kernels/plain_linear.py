"""A linear layer on a weight as torch keeps it, for training and for a base that models share."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle.kernels import native, replay

# Adds the product of its two arguments to the weight's gradient.
AddProduct = Callable[[Tensor, Tensor], None]

_FEW_ROWS = 64  # with more, the kernel is known to match the library's product only on AVX2


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, add_product: AddProduct | None = None
) -> Tensor:
    """`F.linear`. In float32 on the CPU it is two to three times as fast for a few rows.

    With `add_product`, the backward pass may call that and give autograd no gradient for the weight, which
    saves writing one and reading it again.
    """
    if not _suits_extension(x, weight):
        return F.linear(x, weight, bias)
    x, shape = x.contiguous(), (*x.shape[:-1], len(weight))
    # The product comes after its inputs are saved, so that a checkpoint's recomputation stops short of it.
    y = _Blank.apply(x, weight, add_product, shape) if torch.is_grad_enabled() else x.new_empty(shape)
    extension: Any = native.extension()
    addresses, (out, depth) = (x.data_ptr(), weight.data_ptr(), y.data_ptr()), weight.shape
    kernel, threads = extension.linear_unpacked, torch.get_num_threads()
    replay.call_on_rows(lambda rows: kernel(*addresses, rows, depth, out, threads), x.numel() // depth)
    return y if bias is None else y.add_(bias)


def _suits_extension(x: Tensor, weight: Tensor) -> bool:
    return (
        native.takes(x, weight)
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and weight.shape[1:] == x.shape[-1:]
        and weight.is_contiguous()
        and weight.numel() > 0
        and (extension := native.extension()) is not None
        and len(weight) % extension.LANES == 0
        and (extension.LANES == 8 or x.numel() <= _FEW_ROWS * x.shape[-1])
    )


class _Blank(torch.autograd.Function):
    """Room for the product, with its backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, add_product: AddProduct | None, shape: Any) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.add_product = add_product
        return x.new_empty(shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), d_weight = ctx.saved_tensors, None
        if ctx.needs_input_grad[1]:
            factors = grad.reshape(-1, len(weight)).T, x.view(-1, weight.shape[1])
            d_weight = (ctx.add_product or torch.mm)(*factors)
        return grad @ weight if ctx.needs_input_grad[0] else None, d_weight, None, None
