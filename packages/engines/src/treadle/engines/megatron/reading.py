"""Fills a stage from a transformers folder, and holds one layer's tensors at most beside it."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engines import models
from treadle.engines.sharding import one_tensor_at_a_time


def read_hollow(
    options: models.ModelOptions, dtype: torch.dtype, take: Callable[[str, Tensor], None], *, classifier: bool
) -> Any:
    """Shows `take` each parameter, under its name in a `Network`. The model keeps only their shapes."""
    parents: dict[nn.Module, tuple[nn.Module, str]] = {}
    emptied: set[Tensor] = set()
    thread = threading.current_thread()

    def path(module: nn.Module) -> str:
        return f"{path(parents[module][0])}.{parents[module][1]}" if module in parents else "model"

    def empty(name: str, parameter: Tensor) -> None:
        if parameter not in emptied:
            take(name, parameter.detach())
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)
            emptied.add(parameter)

    def on_module(parent: nn.Module, name: str, module: nn.Module) -> None:
        parents[module] = parent, name

    def on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        loaded = getattr(module, name, None) is not None and not parameter.is_meta
        # transformers goes on to compare the embeddings, which lie outside the layers.
        if threading.current_thread() is thread and loaded and ".layers." in path(module):
            empty(f"{path(module)}.{name}", parameter)

    hooks = nn.modules.module
    with (
        hooks.register_module_module_registration_hook(on_module),
        hooks.register_module_parameter_registration_hook(on_parameter),
        one_tensor_at_a_time(),
    ):
        model = models.read_model(options, dtype, classifier=classifier)
    for name, parameter in model.named_parameters(prefix="model"):
        empty(name, parameter)
    return model
