"""Builds the C++ extension. pyproject.toml has everything else."""

import platform
from pathlib import Path

import pybind11
from pybind11.setup_helpers import ParallelCompile
from setuptools import Extension, setup

# BUILD.bazel has the same flags. -ffast-math would break the handling of infinities.
FLAGS = ["-std=c++17", "-O3", "-fopenmp", "-fvisibility=hidden", "-ffp-contract=fast"]
# Python's own flags add debugging information, and wrapping arithmetic that hinders the optimizer.
UNDO_PYTHON_FLAGS = ["-g0", "-fno-wrapv"]
X86_BUILDS = {"_avx2": ["-march=x86-64-v3"], "_avx512": ["-march=x86-64-v4"]}


def extensions(sources: Path) -> list[Extension]:
    """One module for each instruction set of this processor family."""
    ParallelCompile(max=8).install()
    builds = X86_BUILDS if platform.machine() == "x86_64" else {"_portable": []}
    return [
        Extension(
            f"treadle.kernels.{name}",
            sources=sorted(map(str, sources.glob("*.cc"))),
            depends=sorted(map(str, sources.glob("*.h"))),
            include_dirs=[pybind11.get_include()],
            define_macros=[("MODULE", name)],
            extra_compile_args=FLAGS + UNDO_PYTHON_FLAGS + flags,
            extra_link_args=["-fopenmp"],
            optional=True,  # With no compiler, the kernels fall back to PyTorch.
        )
        for name, flags in builds.items()
    ]


if __name__ == "__main__":
    setup(ext_modules=extensions(Path("csrc")))
