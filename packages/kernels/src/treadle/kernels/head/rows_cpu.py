"""The passes of `rows`, in C++, for contiguous float32 or bfloat16 rows."""

import torch
from torch import Tensor

from treadle.kernels import native
from treadle.kernels.head.rows import Scaling


def moments(raw: Tensor, bias: Tensor | None, scaling: Scaling) -> Tensor:
    out = raw.new_empty(len(raw), 4, dtype=torch.float32)
    _run("moments", raw, bias, scaling, out)
    return out


def to_gradient(raw: Tensor, bias: Tensor | None, scaling: Scaling, terms: Tensor) -> None:
    _run("to_gradient", raw, bias, scaling, terms)


def _run(name: str, raw: Tensor, bias: Tensor | None, scaling: Scaling, table: Tensor) -> None:
    kernel = getattr(native.extension(), f"{name}_{native.TYPE_NAMES[raw.dtype]}")
    addresses = raw.data_ptr(), 0 if bias is None else bias.data_ptr(), table.data_ptr()
    kernel(*addresses, *raw.shape, *scaling, torch.get_num_threads())
