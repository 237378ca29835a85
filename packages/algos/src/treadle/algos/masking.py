"""Checks a function's inputs and clears their masked entries."""

from torch import Tensor


def masked(mask: Tensor, **tensors: Tensor) -> list[Tensor]:
    """Each tensor with zeros outside `mask`. It replaces them, since NaN times zero is NaN."""
    for name, tensor in tensors.items():
        if tensor.shape != mask.shape:
            raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, but mask has {tuple(mask.shape)}")
    return [tensor.where(mask.bool(), 0) for tensor in tensors.values()]
