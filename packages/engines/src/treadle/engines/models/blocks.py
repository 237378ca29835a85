"""Compiles a model's repeated blocks, and recomputes them in the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from treadle.engines.models.attention import packs
from treadle.engines.models.vision import takes_images

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from treadle.engines.models.loading import ModelOptions


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    """The layers of the language model: the list of modules in it that holds the most weights."""
    inside = model.get_decoder() if takes_images(model.config) else model
    lists = [module for module in inside.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda found: sum(p.numel() for p in found.parameters()), default=()))


def compiles(options: ModelOptions, model: PreTrainedModel) -> bool:
    """Whether to compile. By default it is worth its minute only for packed models on CUDA."""
    return model.device.type == "cuda" and packs(model) if options.compile is None else options.compile


def compile_blocks(model: PreTrainedModel) -> None:
    """All blocks and all lengths share the compiled code. Attention runs between its graphs, as it is."""
    # Each role, and a single token, need a version of their own, and the default allows only 8.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    torch._dynamo.config.specialize_float = True  # only sizes vary, so an epsilon is a constant
    for block in blocks_of(model):
        block.forward = torch.compile(block.forward, dynamic=True)


class Recomputation:
    """The first `count` blocks keep only their inputs for the backward pass."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self.count = 0
        for index, block in enumerate(blocks):
            block.forward = functools.partial(self._forward, index, block.forward)

    def _forward(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if index >= self.count or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
