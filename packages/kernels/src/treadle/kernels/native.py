"""Finds the C++ extension that suits this processor."""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch


@functools.cache
def extension() -> ModuleType | None:
    """The compiled CPU kernels, or None after an install with no compiler."""
    builds = {"AVX512": "_avx512", "AVX2": "_avx2"}
    name = f"{__package__}.{builds.get(torch.backends.cpu.get_cpu_capability(), '_portable')}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None
