"""The head's Triton kernels with all options and with none, typed for compiling ahead of time."""

import itertools
from collections.abc import Iterator

import triton

from treadle.kernels.head import rows_triton


def variants(device: str) -> Iterator[tuple[triton.JITFunction, dict[str, str], dict[str, int]]]:
    """Each kernel with the types of its arguments and the values of its constants."""
    kernels = rows_triton.moments_kernel, rows_triton.gradient_kernel
    for kernel, raw, option in itertools.product(kernels, ["*fp32", "*bf16"], [False, True]):
        types = dict(zip(kernel.arg_names, [raw, "*fp32", "*fp32", "i32", "fp32", "fp32"], strict=False))
        yield (
            kernel,
            types,
            {"BIASED": option, "CAPPED": option, "BLOCK": rows_triton.LAUNCH[device]["BLOCK"]},
        )
