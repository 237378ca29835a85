"""One step of the gated delta rule, as in Qwen3.5, for the CPU.

transformers' own makes four copies of the state, which for a batch of rows is larger than the weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engines.models import calls, rebound

_STEP = "torch_recurrent_gated_delta_rule"


def step_in_place(model: nn.Module, works: Callable[[], bool]) -> None:
    """Gives the step to the layers that take it, unless the model then fails `works`."""
    layers = [module for module in model.modules() if calls(module, _STEP)]
    for layer in layers:
        layer.forward = torch.compiler.disable(rebound(layer, {_STEP: _step}))
    if layers and not works():
        for layer in layers:
            del layer.forward


def _step(
    query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, initial_state: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    """https://arxiv.org/abs/2412.06464, with `q` and `k` of unit length. It overwrites the state `S`.

        S = exp(g) * S,    S += k (beta * (v - S^T k))^T,    output = S^T q / sqrt(size)

    Args:
        query, key, value: `[rows, 1, heads, size]`. Several heads of `value` may share one of the others.
        g, beta: `[rows, 1, heads]`.
        initial_state: `[rows, heads, key size, value size]`.
    """
    pair = torch.stack([query, key], 3).squeeze(1).float()  # [rows, heads, 2, size]
    pair = pair * (pair.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    pair = pair.repeat_interleave(value.shape[2] // key.shape[2], 1)
    q, k = pair.unbind(2)
    state = initial_state.float().mul_(g[:, 0, :, None, None].float().exp())
    read, known = (pair @ state).unbind(2)
    change = (value[:, 0] - known) * beta[:, 0, :, None]
    state.addcmul_(k[..., None], change[..., None, :])
    output = (read + (q * k).sum(-1, keepdim=True) * change) * q.shape[-1] ** -0.5
    return output[:, None].to(query.dtype), state
