"""A layer's experts, repacked for decoding on the CPU, where each gets only a few tokens."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engines.models import agree
from treadle.kernels import FrozenLinear

logger = logging.getLogger(__name__)


class FrozenStack(nn.Module):
    """A linear layer for each expert. `weight` is `[experts, out, in]`."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._layers = [FrozenLinear(own, None) for own in weight]

    def load(self, weight: Tensor, _: Tensor | None = None) -> None:
        for layer, own in zip(self._layers, weight, strict=True):
            layer.load(own, None)

    def forward(self, x: Tensor, counts: dict[int, int]) -> Tensor:
        """The rows of `x` are sorted by expert, and `counts` has those experts that have any."""
        parts = zip(counts, x.split([*counts.values()]), strict=True)
        return torch.cat([self._layers[expert].forward(part) for expert, part in parts])


class FrozenExperts(nn.Module):
    """Stands in for transformers' stacked experts. Each child has the name of the weight that it holds."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = FrozenStack(experts.gate_up_proj), FrozenStack(experts.down_proj)
        self._activate = experts.act_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen, order = top_k_index.flatten().sort()
        counts = dict(torch.stack(chosen.unique_consecutive(return_counts=True), 1).tolist())
        gate, up = self.gate_up_proj(hidden_states[order // top_k_index.shape[1]], counts).chunk(2, -1)
        outputs = self.down_proj(self._activate(gate) * up, counts)[order.argsort()]
        weighted = outputs.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)


@torch.no_grad()
def frozen_experts(module: Any) -> FrozenExperts | None:
    """The stand-in for `module`, if that holds experts and the two give the same outputs."""
    if dict(module.named_parameters()).keys() != {"gate_up_proj", "down_proj"}:
        return None
    try:
        frozen, weight = FrozenExperts(module), module.gate_up_proj
        hidden = torch.arange(3.0 * weight.shape[2]).cos().view(3, -1)
        hidden *= torch.tensor([[1], [30], [1000]])  # some families clamp what is large
        shares = torch.tensor([[0.7, 0.3]] * 3, dtype=weight.dtype)
        inputs = hidden.to(weight.dtype), torch.tensor([[0, 1], [1, 0], [0, 1]]), shares
        if all(agree(*rows, weight.dtype) for rows in zip(frozen(*inputs), module(*inputs), strict=True)):
            return frozen
    except Exception as error:  # models fail in every way on inputs that they were not written for
        logger.info("%s is not repacked: %r", type(module).__name__, error)
    return None
