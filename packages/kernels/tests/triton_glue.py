"""Runs and compiles Triton kernels on a machine with no GPU.

`TRITON_INTERPRET=1` takes effect when triton is imported, and so for the whole process. These functions
switch one test instead, which lets interpreted, compiled and real launches share one pytest run.
"""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit


def interpret(monkeypatch: pytest.MonkeyPatch) -> None:
    """Makes every launch run in Triton's interpreter, on CPU tensors."""

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
        interpreter.InterpretedFunction(kernel.fn).run(*args, **kwargs)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        patches = interpreter._patch_lang(function.fn)
        try:
            return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)
        finally:
            patches.restore()

    def patch_tensor(tensor: Any, patches: Any, stock: Any = interpreter._patch_lang_tensor) -> None:
        stock(tensor, patches)  # triton 3.6 calls int() on a loop bound's vector, which NumPy 2.4 refuses
        patches.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(jit.JITFunction, "run", launch)
    monkeypatch.setattr(jit.JITFunction, "__call__", call)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    _repair_bfloat16(monkeypatch)


def _repair_bfloat16(monkeypatch: pytest.MonkeyPatch) -> None:
    """The interpreter keeps bfloat16 as uint16 and computes on those integers, and its casts truncate."""
    builder = interpreter.InterpreterBuilder
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def widen(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self: Any, x: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return cast(self, widen(x), dtype)
        rounded = torch.tensor(widen(x).data).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def wide_binary(self: Any, a: Any, b: Any, operation: Any) -> Any:
        result = binary(self, widen(a), widen(b), operation)
        narrow = a.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return rounding_cast(self, result, tl.bfloat16) if narrow else result

    monkeypatch.setattr(builder, "cast_impl", rounding_cast)
    monkeypatch.setattr(builder, "binary_op", wide_binary)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest))


def compile_only(monkeypatch: pytest.MonkeyPatch, capability: int, cache: Path) -> list[Any]:
    """Makes every launch compile for a CUDA capability and run nothing. The list collects the kernels."""
    kernels, run = [], jit.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
        kernels.append(run(kernel, *args, **(kwargs | {"warmup": True})))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(jit.JITFunction, "run", launch)
    return kernels


def resources(kernel: Any, folder: Path) -> dict[str, int]:
    """What a thread of a compiled kernel uses: `REG` registers, and `STACK` bytes, which hold any spills."""
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return {name: int(size) for name, size in re.findall(r"(REG|STACK):(\d+)", report)}
