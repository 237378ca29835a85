"""Lets SGLang import its compiled operators. On a plain CPU it then uses its own torch versions."""

import importlib.machinery
import sys

import torch

torch.cuda.synchronize = lambda device=None: None  # SGLang calls it when it sleeps, on any device


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

    return absent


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
