"""Lets the real Transformer Engine run on a CPU, with this file's parent folder first on the path.

Its modules, autograd functions and collectives are its own. Only the three kernels below are not.
"""

import importlib
import importlib.metadata
import os
import pkgutil
import sys
import types
from unittest import mock

import torch

__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = importlib.metadata.version(__name__)
TE_DEVICE_TYPE = "cpu"  # its hook for other devices


def _product(a, turn_a, b, turn_b, out, *rest, **_):
    """cuBLAS counts by columns, so this is `b @ a`."""
    assert out is None
    bias, backward = rest[2], rest[6]
    rows, a = b.flatten(0, -2), a.flatten(0, -2)
    out = (rows.T if turn_b else b) @ (a.T if turn_a else a)
    if bias is not None and not backward:
        out += bias
    return out, rows.sum(0) if backward and bias is not None else None, None, None


def _norm(x, weight, eps, *rest):
    weight = weight + rest[-1]  # true if it is stored less one
    scales = (x.float().square().mean(-1) + eps).rsqrt()
    return (x * scales[:, None] * weight).to(x.dtype), None, scales


def _norm_gradients(gradient, x, scales, weight, _, less_one):
    normal, scaled = x * scales[:, None], gradient.float() * (weight + less_one)
    own = (scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * scales[:, None]
    return own.to(x.dtype), (gradient * normal).sum(0).to(weight.dtype)


class _Kernels(types.ModuleType):
    """Any other name can be imported, and fails when it is called."""

    __all__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _Absent(name, (), {}))
        return getattr(self, name)


class _Absent(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))  # a member of an enumeration
        return getattr(cls, name)

    @property
    def __members__(cls):
        return [name for name in vars(cls) if not name.startswith("_")]

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"the kernel {cls.__name__} has no stand-in")


_kernels = sys.modules["transformer_engine_torch"] = _Kernels("transformer_engine_torch")
_kernels.generic_gemm, _kernels.rmsnorm_fwd, _kernels.rmsnorm_bwd = _product, _norm, _norm_gradients
importlib.import_module("torch._dynamo")  # it looks for these too
sys.modules |= {name: mock.MagicMock() for name in ("einops", "onnx", "onnxscript")}  # for other uses
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=9, minor=0)
torch.cuda.current_device = lambda: torch.device("cpu", 0)
torch.cuda.is_current_stream_capturing = lambda: False
torch.Tensor.cuda = lambda tensor: tensor

with mock.patch.dict(os.environ, NVTE_PROJECT_BUILDING="1"):  # or else it loads CUDA's libraries
    importlib.import_module(f"{__name__}.common").load_framework_extension = lambda _: None
_base = importlib.import_module(f"{__name__}.pytorch.module.base").TransformerEngineBaseModule
_base.__init__ = mock.patch("torch.cuda.is_available", mock.Mock(return_value=True))(_base.__init__)
