"""Keeps a rank in step with the others when its pass runs out of memory.

They wait for it in that pass's next collective, and every pass makes the same ones. So it makes the pass
again with next to no tokens, and leaves out the collectives that it has been to.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Lockstep:
    """Every collective of a pass goes through this."""

    def __init__(self) -> None:
        self._made = 0
        self._to_skip = 0

    def begin_pass(self, *, again: bool = False) -> None:
        self._made, self._to_skip = 0, self._made if again else 0

    def call(self, collective: Callable[..., Any], output: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._made < self._to_skip:
            output.zero_()
            work = None
        else:
            work = collective(output, *args, **kwargs)
        self._made += 1
        return work


class Counted:
    """A collective in the form that FSDP takes in place of its own."""

    def __init__(self, lockstep: Lockstep, collective: Callable[..., Any]) -> None:
        self._lockstep = lockstep
        self._collective = collective

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        return self._lockstep.call(self._collective, output_tensor, input_tensor, **options)


# Newer versions of torch warn of the older names.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
