"""The sampler's own copy of the weights."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.engines.models import tower_of
from treadle.kernels import FrozenLinear
from treadle.rollout.native.experts import FrozenStack, frozen_experts

logger = logging.getLogger(__name__)


class _Frozen(NamedTuple):
    layer: FrozenLinear | FrozenStack
    transposed: bool  # GPT-2 stores a weight as [in, out]
    bias: str | None


def repack(model: Any) -> None:
    """Has the linear layers compute on frozen copies, which more than halves the time of each probe."""
    for layer in _linears(model).values():
        layer.forward = FrozenLinear(
            layer.weight if type(layer) is nn.Linear else layer.weight.T, layer.bias
        ).forward


def _linears(model: Any) -> dict[str, Any]:
    from transformers.pytorch_utils import Conv1D  # slow to import

    untried = {module for part in tower_of(model) for module in part.modules()}
    modules = model.named_modules(remove_duplicate=False)
    return {p: layer for p, layer in modules if type(layer) in (nn.Linear, Conv1D) and layer not in untried}


class WeightStore:
    """Writes tensors, by their transformers names, to wherever `model` keeps them."""

    def __init__(self, model: nn.Module, *, adapter: bool = False) -> None:
        self._model = model
        self._plain = {name: p for name, p in model.named_parameters() if p.requires_grad or not adapter}
        self.shapes = {name: tuple(parameter.shape) for name, parameter in self._plain.items()}
        self._frozen: dict[str, list[_Frozen]] = {}  # a tied weight is in several layers

    def freeze_linears(self, trial: Callable[[], object]) -> None:
        """After `repack`, drops the plain weights, unless `trial` shows that the model reads them."""
        name_of = {parameter: name for name, parameter in self._plain.items()}
        layers = _linears(self._model)
        for path, layer in layers.items():
            frozen, transposed = layer.forward.__self__, type(layer) is not nn.Linear
            frozen.load(layer.weight.T if transposed else layer.weight, layer.bias)  # a pass may change them
            self._model.set_submodule(path, frozen)
            entry = _Frozen(frozen, transposed, name_of.get(layer.bias))
            self._frozen.setdefault(name_of[layer.weight], []).append(entry)
        for path, module in list(self._model.named_modules()):
            if experts := frozen_experts(module):
                layers[path] = module
                self._model.set_submodule(path, experts)
                for name, weight in module.named_parameters():
                    self._frozen[name_of[weight]] = [_Frozen(getattr(experts, name), False, None)]
        try:
            trial()
        except AttributeError as error:
            logger.info("%s keeps its own linear layers: %r", type(self._model).__name__, error)
            self._frozen.clear()
            for path, layer in layers.items():
                vars(layer).pop("forward", None)
                self._model.set_submodule(path, layer)
        self._plain = {name_of[p]: p for p in self._model.parameters() if p in name_of}

    @torch.no_grad()
    def write(self, bucket: Mapping[str, Tensor]) -> None:
        for name, tensor in bucket.items():
            if name in self._plain:
                self._plain[name].copy_(tensor)
            for layer, transposed, bias in self._frozen.get(name, ()):
                layer.load(tensor.T if transposed else tensor, bucket[bias] if bias else None)
