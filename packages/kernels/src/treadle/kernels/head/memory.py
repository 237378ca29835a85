"""Large buffers. On the CPU, faulting in fresh pages costs more than both passes over the logits."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from treadle.kernels import native

_spare: list[Tensor] = []  # CPU buffers that no call is using


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor, on huge pages where the system grants them."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu and (extension := native.extension()):
        extension.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


@contextlib.contextmanager
def borrow(like: Tensor, size: int) -> Iterator[Tensor]:
    """A flat buffer for the length of the block. The CPU's is kept for the next call."""
    if not like.is_cpu:
        yield like.new_empty(size)
        return
    size *= like.element_size()
    try:
        buffer = _spare.pop()
    except IndexError:
        buffer = None
    if buffer is None or len(buffer) < size:
        with torch.inference_mode(False):  # the next call may be outside it
            buffer = empty([size], torch.uint8, like.device)
    yield buffer[:size].view(like.dtype)
    _spare.append(buffer)
