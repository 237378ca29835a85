"""Lets SGLang import its compiled operators. On a plain CPU it then uses its own torch versions."""

import importlib.machinery
import sys
import types

import torch

torch.cuda.synchronize = lambda device=None: None  # SGLang calls it when it sleeps, on any device
torch.cuda.cudart = lambda: types.SimpleNamespace(cudaHostRegister=lambda *_: 0)  # pins its table of routes


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

    return absent


# The processor of Qwen-VL imports Qwen3.5, which looks these up. No test calls them.
for _name in (
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
):
    setattr(torch.ops.sgl_kernel, _name, __getattr__(_name))


class _Submodules:
    def find_spec(self, name, path, target=None):
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":  # SGLang has its own of that
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
