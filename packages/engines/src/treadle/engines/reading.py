"""Reads a model without ever holding all of it.

transformers converts a family's files only as a whole, and in an order of its own. So each parameter is
caught as it is put into its module.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engines import models


@contextlib.contextmanager
def as_each_loads(catch: Callable[[nn.Module, str, nn.Parameter], None]) -> Iterator[None]:
    """Shows `catch` each parameter that this thread reads, with its module and its name there."""
    thread = threading.current_thread()

    def on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        loaded = getattr(module, name, None) is not None and not parameter.is_meta
        if loaded and threading.current_thread() is thread:
            catch(module, name, parameter)

    with nn.modules.module.register_module_parameter_registration_hook(on_parameter), _one_tensor_at_a_time():
        yield


def read_hollow(
    options: models.ModelOptions, dtype: torch.dtype, take: Callable[[str, Tensor], None], *, classifier: bool
) -> Any:
    """Shows `take` each parameter, a tied one under each of its names. The model keeps only their shapes."""
    parents: dict[nn.Module, tuple[nn.Module, str]] = {}
    emptied: set[Tensor] = set()

    def prefix(module: nn.Module) -> str:
        return f"{prefix(parents[module][0])}{parents[module][1]}." if module in parents else ""

    def in_block(module: nn.Module) -> bool:
        return isinstance(module, nn.ModuleList) or (module in parents and in_block(parents[module][0]))

    def empty(parameter: Tensor) -> None:
        parameter.data = parameter.new_zeros(()).expand(parameter.shape)
        emptied.add(parameter)

    def on_module(parent: nn.Module, name: str, module: nn.Module) -> None:
        parents[module] = parent, name

    def catch(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        # transformers goes on to compare the embeddings, and to fill a new head.
        if in_block(module) and parameter not in emptied:
            take(prefix(module) + name, parameter)
            empty(parameter)

    with nn.modules.module.register_module_module_registration_hook(on_module), as_each_loads(catch):
        model = models.read_model(options, dtype, classifier=classifier)
    rest = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p not in emptied}
    for name, parameter in rest.items():
        take(name, parameter)
    for parameter in rest.values():
        empty(parameter)
    return model


@contextlib.contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """Or else transformers' threads read the whole model ahead."""
    variable = "HF_DEACTIVATE_ASYNC_LOAD"
    before = os.environ.get(variable)
    os.environ[variable] = "1"
    try:
        yield
    finally:
        os.environ.pop(variable, None)
        if before is not None:
            os.environ[variable] = before
