"""Sums the gradients of the head's inputs over chunks."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.kernels.head import memory
from treadle.kernels.head.spec import Head


class Gradients:
    """The gradients of the hidden states, the weight and the bias, each only if it is `wanted`."""

    def __init__(self, hidden: Tensor, head: Head, wanted: Sequence[bool], *, one_chunk: bool) -> None:
        self.head = head
        self.empty = True  # the first chunk overwrites the weight's gradient, which saves clearing it
        self.hidden = self.weight = self.bias = None
        if wanted[0]:
            dtype = hidden.dtype if head.weight is None else torch.float32
            self.hidden = hidden.new_zeros(hidden.shape, dtype=dtype)
        if wanted[1] and head.weight is not None:
            dtype = hidden.dtype if one_chunk else torch.float32
            self.weight = memory.empty(head.weight.shape, dtype, hidden.device)
        if wanted[2] and head.bias is not None:
            self.bias = hidden.new_zeros(head.bias.shape, dtype=torch.float32)

    def add(self, hidden: Tensor, tokens: slice, tiles: list[tuple[slice, Tensor]]) -> None:
        """Adds one chunk, given its hidden states and the gradient of its raw products by columns."""
        for columns, tile in tiles:
            if self.hidden is not None:
                if self.head.weight is None:
                    self.hidden[tokens, columns] = tile
                else:
                    _add_product(self.hidden[tokens], tile, self.head.weight[columns], overwrite=False)
            if self.weight is not None:
                _add_product(self.weight[columns], tile.T, hidden, overwrite=self.empty)
            if self.bias is not None:
                self.bias[columns] += tile.sum(0, dtype=torch.float32)
        self.empty = False

    def finish(self) -> tuple[Tensor | None, ...]:
        """The three sums. Autograd rounds them to the types of the inputs."""
        if self.weight is not None and self.empty:
            self.weight.zero_()
        if self.hidden is not None and self.head.split and self.head.weight is not None:
            dist.all_reduce(self.hidden, group=self.head.split.group)
        return self.hidden, self.weight, self.bias


def _add_product(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool) -> None:
    beta = 0 if overwrite else 1
    if total.dtype == a.dtype:
        torch.addmm(total, a, b, beta=beta, out=total)
    elif total.device.type == "cuda" and a.element_size() == 2:  # only cuBLAS sums straight into float32
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    elif overwrite:
        total.copy_(a @ b)
    else:
        total += a @ b
