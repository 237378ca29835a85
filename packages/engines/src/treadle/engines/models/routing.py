"""The routers of a mixture of experts: they compute in float32, report their choices, and replay others."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.engines.models.probing import probe_tokens
from treadle.protocol import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

logger = logging.getLogger(__name__)

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class Routed(NamedTuple):
    """One layer's choice for each position of a pass."""

    logits: Tensor  # [positions, experts]
    weights: Tensor  # [positions, k]
    chosen: Tensor  # [positions, k]


class Routers:
    """Each router runs its family's own code. A probe finds how that code weighs the chosen experts."""

    def __init__(self, model: PreTrainedModel, routers: list[nn.Module]) -> None:
        self.layers = len(routers)
        self._scale = getattr(routers[0], "routed_scaling_factor", 1.0)
        self._replay: Tensor | None = None
        self._seen: dict[int, Routed] | None = None
        for layer, router in enumerate(routers):
            router.forward = torch.compiler.disable(functools.partial(self._route, layer, router))
        with torch.no_grad(), self.watching() as seen:
            model(input_ids=probe_tokens(model, 6)[None], use_cache=False)
            found = [seen[layer] for layer in range(self.layers)]
        self.experts, self.top_k = found[0].logits.shape[1], found[0].chosen.shape[1]
        for self._sigmoid, self._normalizes in itertools.product((False, True), repeat=2):
            if all(torch.allclose(self._weigh(x.logits, x.chosen), x.weights, atol=1e-6) for x in found):
                return
        raise NotImplementedError("experts are weighed in an unknown way")

    @contextlib.contextmanager
    def watching(self, replay: Tensor | None = None) -> Iterator[dict[int, Routed]]:
        """Gives each layer's choice in one pass, whose backward pass belongs inside too.

        Args:
            replay: `[positions, layers, k]`, the experts to use in place of the routers' own.
        """
        self._replay, self._seen = replay, {}
        try:
            yield self._seen
        finally:
            self._seen.clear()
            self._replay = self._seen = None

    def routes(self, seen: dict[int, Routed]) -> Tensor:
        """`[positions, layers, k]`."""
        return torch.stack([seen[layer].chosen for layer in range(self.layers)], 1).to(torch.int16)

    def probabilities(self, logits: Tensor) -> Tensor:
        return nn.functional.normalize(logits.sigmoid(), p=1, dim=-1) if self._sigmoid else logits.softmax(-1)

    def _route(self, layer: int, router: nn.Module, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        exact: Any = _InFloat32(router)
        logits, weights, chosen = type(router).forward(exact, hidden.float())
        if self._replay is not None:
            chosen = self._replay[:, layer].long()
            weights = self._weigh(logits, chosen)
        if self._seen is not None:  # a recomputed block comes here twice
            self._seen.setdefault(layer, Routed(logits, weights, chosen))
        return logits, weights.to(hidden.dtype), chosen

    def _weigh(self, logits: Tensor, chosen: Tensor) -> Tensor:
        scores = (logits.sigmoid() if self._sigmoid else logits.softmax(-1)).gather(1, chosen)
        return self._scale * (scores / (scores.sum(-1, keepdim=True) + 1e-20) if self._normalizes else scores)


class _InFloat32:
    """A module as its own `forward` sees it, but with float32 parameters."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def has_experts(config: PreTrainedConfig) -> bool:
    return any(getattr(config.get_text_config(), name, None) for name in _EXPERT_COUNTS)


def routed_layers(model: PreTrainedModel) -> list[int]:
    """The numbers of the layers that have a router."""
    return [int(number) for name in _named_routers(model) for number in re.findall(r"layers\.(\d+)\.", name)]


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Router")


def _named_routers(model: PreTrainedModel) -> dict[str, nn.Module]:
    return {name: part for name, part in model.named_modules() if is_router(part)}


def take_over_routers(model: PreTrainedModel) -> None:
    """Gives `model` its `Routers`, if it has routers of the usual form."""
    routers = list(_named_routers(model).values())
    try:
        model.treadle_routers = Routers(model, routers) if routers else None
    except Exception as error:  # models fail in every way on inputs that they were not written for
        logger.info("%s keeps its own routers: %r", type(model).__name__, error)
        for router in routers:
            vars(router).pop("forward", None)


def routers_of(model: PreTrainedModel, needed_by: str | None = None) -> Routers | None:
    """`needed_by` names a key that cannot do without them."""
    routers = getattr(model, "treadle_routers", None)
    if needed_by and routers is None:
        raise UserError(f"{needed_by}: {type(model).__name__} has no routers of a form that treadle knows.")
    return routers
