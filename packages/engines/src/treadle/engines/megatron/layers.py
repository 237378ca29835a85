"""Megatron's transformer layer, with treadle's attention, router and experts in it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import (
    ModuleSpec,
    TransformerConfig,
    TransformerLayer,
    TransformerLayerSubmodules,
)
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor, nn

from treadle.kernels import rms_norm, rotary, swiglu


@dataclass
class Pass(PackedSeqParams):
    """What layers need of a micro-batch. It is an argument, since a pipeline has several under way."""

    qkv_format: str = "thd"
    attend: Any = None
    cos: Any = None  # [tokens, head size], without the padding that sequence parallelism needs
    sin: Any = None
    routes: Tensor | None = None  # [this rank's tokens, the model's layers, k], to replay
    routed: dict[int, tuple[Tensor, Tensor]] | None = None  # takes each layer's probabilities and choices
    places: Any = None  # those of this rank's tokens that show images
    deeper: Sequence[Tensor] = ()  # for each of the first layers, the features that it adds there


class Layer(TransformerLayer):
    """Shows the router its pass, also when the layer is recomputed, and adds Qwen3-VL's deeper features."""

    def forward(self, *args: Any, packed_seq_params: Pass, **options: Any) -> Any:
        given, routers = packed_seq_params, [self.mlp.router] if isinstance(self.mlp, MoELayer) else []
        for router in routers:
            router.given = given
        try:
            hidden, context = super().forward(*args, packed_seq_params=given, **options)
        finally:  # torch ends a recomputation early with an exception
            for router in routers:
                del router.given
        if self.layer_number <= len(given.deeper):
            hidden = hidden.index_add(0, given.places, given.deeper[self.layer_number - 1])
        return hidden, context


class Router(nn.Module):
    """Qwen3's, in float32. Megatron's replays routes only in the order of its calls."""

    given: Pass

    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.weight = _parameter(config, config.num_moe_experts, config.hidden_size)
        self._k, self._normalizes = config.moe_router_topk, not config.moe_router_pre_softmax

    def set_layer_number(self, number: int) -> None:
        self._layer = number - 1

    def forward(self, hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        """Each expert's weight and whether it is chosen, both `[tokens, experts]`."""
        probs = F.linear(hidden.flatten(0, 1).float(), self.weight.float()).softmax(-1)
        chosen = probs.topk(self._k).indices
        if self.given.routes is not None:
            replayed = self.given.routes[:, self._layer].long()
            # Padding names one expert k times, and Megatron counts on k different ones.
            chosen = replayed.where(replayed.sort().values.diff().all(-1, keepdim=True), chosen)
        if self.given.routed is not None:
            self.given.routed[self._layer] = probs, chosen
        used = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, chosen, True)
        weights = probs * used
        return weights / (weights.sum(-1, keepdim=True) + 1e-20) if self._normalizes else weights, used


class Attention(nn.Module):
    """Megatron's own takes neither a shared prefix nor positions that are given."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, packed_seq_params: Pass, **__: Any) -> Tensor:
        given = packed_seq_params
        length, padding = len(given.cos), len(q) - len(given.cos)
        q, k = (rotary(x[:length], given.cos, given.sin) for x in (q, k))
        output = given.attend(q, k, v[:length], scale=q.shape[-1] ** -0.5)
        return F.pad(output, (0, 0, 0, 0, 0, padding)) if padding else output


class Norm(nn.Module):
    """Without Transformer Engine, Megatron has none for sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = _parameter(config, hidden_size)
        self._eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self._eps)


class Experts(nn.Module):
    """This rank's experts, stacked as in transformers, in two grouped products."""

    def __init__(self, count: int, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.gate_up_proj = _parameter(config, count, 2 * width, config.hidden_size)
        self.down_proj = _parameter(config, count, config.hidden_size, width)

    def forward(self, x: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """The rows of `x` are sorted by expert, and `counts` says how many each has."""
        if not len(x):  # the backward pass must still reach both, for its exchanges
            return x * weights[:, None].to(x.dtype), None
        ends = counts.cumsum(0).to(x.device, torch.int32)
        inner = swiglu(*F.grouped_mm(x, self.gate_up_proj.mT, offs=ends).chunk(2, -1))
        return F.grouped_mm((inner * weights[:, None]).to(x.dtype), self.down_proj.mT, offs=ends), None


def parts() -> tuple[Any, Any, Any]:
    """The classes of the column-parallel product, the row-parallel one and the norm."""
    if not HAVE_TE:
        return ColumnParallelLinear, RowParallelLinear, Norm
    from megatron.core.extensions.transformer_engine import (
        TEColumnParallelLinear,
        TENorm,
        TERowParallelLinear,
    )

    return TEColumnParallelLinear, TERowParallelLinear, TENorm


def layer_spec(config: TransformerConfig) -> ModuleSpec:
    column, row, norm = parts()
    head_norm = norm if config.qk_layernorm else None
    attention = SelfAttentionSubmodules(
        linear_qkv=column,
        core_attention=Attention,
        linear_proj=row,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    if config.num_moe_experts:
        mlp = functools.partial(MoELayer, submodules=MoESubmodules(experts=Experts, router=Router))
    else:
        mlp = functools.partial(
            MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row)
        )
    submodules = TransformerLayerSubmodules(
        input_layernorm=norm,
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=norm,
        mlp=mlp,
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(Layer, submodules=submodules)


def _parameter(config: TransformerConfig, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=torch.cuda.current_device()))
