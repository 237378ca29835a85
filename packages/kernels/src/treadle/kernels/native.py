"""Finds the C++ extension that suits this processor."""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch
from torch import Tensor, nn

TYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16"}
_PLAIN = (Tensor, nn.Parameter)  # a subclass, such as DTensor, may have no memory of its own


@functools.cache
def extension() -> ModuleType | None:
    """The compiled CPU kernels, or None after an install with no compiler."""
    builds = {"AVX512": "_avx512", "AVX2": "_avx2"}
    name = f"{__package__}.{builds.get(torch.backends.cpu.get_cpu_capability(), '_portable')}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def takes(a: Tensor, b: Tensor) -> bool:
    """Whether the extension can work on these two."""
    return (
        not torch.compiler.is_compiling()  # the compiler fuses the plain form itself
        and a.is_cpu
        and b.is_cpu
        and type(a) in _PLAIN
        and type(b) in _PLAIN
        and a.dtype == b.dtype
        and a.dtype in TYPE_NAMES
        and a.ndim > 0
        and a.numel() > 0
        and extension() is not None
    )
