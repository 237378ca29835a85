"""Input checks, and arithmetic that never reads outside a mask."""

from typing import Any, get_args

import torch
from torch import Tensor


def check_shape(shape: tuple[int, ...], layout: str, **tensors: Tensor | None) -> None:
    """Raises an error that names the first tensor whose shape is not `shape`."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"{name} has the shape {list(tensor.shape)}, but must be {layout} = {list(shape)}"
            )


def check_layout(layout: str, **tensors: Tensor) -> None:
    """Raises an error that names the first tensor without the dimensions of `layout`, such as `[rows]`."""
    for name, tensor in tensors.items():
        if tensor.dim() != layout.count(",") + 1:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, but must be {layout}")


def check_choice(choices: Any, **options: str) -> None:
    """Raises an error that names the first option that is not in the `Literal` type `choices`."""
    for name, option in options.items():
        if option not in get_args(choices):
            raise ValueError(f"{name} is {option!r}, but must be one of {', '.join(get_args(choices))}")


def check_range(low: float, high: float, **options: float) -> None:
    """Raises an error that names the first option outside `low` to `high`."""
    for name, option in options.items():
        if not low <= option <= high:
            raise ValueError(f"{name} is {option}, but must be from {low} to {high}")


def precise(tensor: Tensor) -> Tensor:
    """`tensor` in float32 at least. In bfloat16, the ratios next to 1 are 0.996 and 1.008."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def masked(mask: Tensor, **tensors: Tensor) -> list[Tensor]:
    """The mask as booleans, then a copy of each tensor in float32 at least, with zeros outside the mask.

    Entries are replaced and not multiplied, since NaN times zero is NaN, in gradients too.

    Args:
        mask: `[rows, tokens]`, non-zero for the tokens that count.
        tensors: `[rows, tokens]` each. An error about a shape names the keyword.
    """
    check_layout("[rows, tokens]", mask=mask)
    check_shape(mask.shape, "[rows, tokens]", **tensors)
    mask = mask.bool()
    return [mask, *(precise(tensor).where(mask, 0) for tensor in tensors.values())]


def mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the `values` under a boolean mask, or zero if there are none."""
    return values.where(mask, 0).sum() / mask.count_nonzero().clamp(min=1)


def row_mean(values: Tensor, mask: Tensor) -> Tensor:
    """`[rows, 1]`: the mean of each row under a boolean mask, or zero for an empty row."""
    return values.where(mask, 0).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)


@torch.no_grad()
def whiten(values: Tensor, mask: Tensor, *, eps: float = 1e-8) -> Tensor:
    """Shifts and scales the values of a whole batch to mean 0 and variance 1. Equal ones give exactly zero.

        x' = (x - mean(x)) / sqrt(var(x) + eps)

    Args:
        values, mask: `[rows, tokens]`.
    """
    mask, values = masked(mask, values=values)
    if not mask.numel():
        return values
    count, outside = mask.count_nonzero(), ~mask
    # The mean of equal numbers is not exact, but that of their distances from one of them is.
    values.sub_(values.take(mask.flatten().max(0).indices)).masked_fill_(outside, 0)
    values.sub_(values.sum() / count.clamp(min=1)).masked_fill_(outside, 0)
    return values.mul_((values.square().sum() / (count - 1).clamp(min=1) + eps).rsqrt())
