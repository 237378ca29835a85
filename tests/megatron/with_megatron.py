"""Gives the processes that a test starts a megatron-core that runs on the CPU."""

import contextlib
import importlib.metadata
import os
import sys
from pathlib import Path

import pytest

NEEDS_MEGATRON = pytest.mark.skipif(
    not os.environ.get("MEGATRON_IS_THERE")
    and not any(importlib.metadata.distributions(name="megatron-core")),
    reason="./bazel test //tests:megatron installs megatron-core",
)


@contextlib.contextmanager
def on_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent / "on_cpu")
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        patch.setenv("TORCHDYNAMO_DISABLE", "1")  # Megatron would compile a few small functions
        yield
