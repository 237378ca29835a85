"""A linear layer for inference, which keeps its weight in the layout that multiplies fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FrozenLinear(nn.Module):
    """`F.linear(x, weight, bias)` with no gradient. `weight` is `[out, in]`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight = weight.new_empty(weight.shape)
        self._bias = None if bias is None else weight.new_empty(bias.shape)
        self.load(weight, bias)

    @torch.no_grad()
    def load(self, weight: Tensor, bias: Tensor | None) -> None:
        """Copies in new values, cast to the dtype of the first weight."""
        self._weight.copy_(weight)
        if self._bias is not None and bias is not None:
            self._bias.copy_(bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self._weight, self._bias)
