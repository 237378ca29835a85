"""Where each of a stage's parameters lies in transformers' tensors.

This one table serves loading, sending, exporting and checkpoints.
"""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from treadle.engines.megatron.stage import Stage

_ALL = slice(0, None)


@dataclass(frozen=True)
class Piece:
    """`parameter[own]` is `tensor[whole]`."""

    name: str  # of the tensor, as in a `Network`
    whole: tuple[slice, ...] = ()
    own: tuple[slice, ...] = ()


@dataclass
class Share:
    """A parameter of this rank."""

    parameter: nn.Parameter
    pieces: list[Piece]
    copies: Any  # the process group of the ranks that have it too, and whose gradients add up
    counts: bool = True  # False if another such group has the same values and the same sum
    tied: Any = None  # the process group with the other end of the pipeline, if that has it too
    owner: int = 0  # the rank of `copies` that steps, saves and sends it

    @property
    def owned(self) -> bool:
        return self.copies.rank() == self.owner


def shares_of(stage: Stage) -> list[Share]:
    """The owners are chosen so that the ranks of a group have about equal parts."""
    shares = list(_shares(stage))
    if {share.parameter for share in shares} != set(stage.parameters()):
        raise ValueError("Megatron's options add or remove parameters, so this is no longer the same model")
    loads: dict[Any, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for share in sorted(shares, key=lambda share: -share.parameter.numel()):
        load = loads[share.copies]
        share.owner = min(range(share.copies.size()), key=load.__getitem__)
        load[share.owner] += share.parameter.numel()
    return shares


def _shares(stage: Stage) -> Iterator[Share]:
    groups, body = stage.groups, "model.model.language_model" if stage.sees else "model.model"
    vocabulary, embeddings = _part(stage.vocabulary, groups.tp), f"{body}.embed_tokens.weight"
    tied = groups.embd if stage.tied and stage.first != stage.last else None
    if stage.embedding is not None:
        yield Share(stage.embedding.weight, _joined([(embeddings, vocabulary)]), groups.dp_cp, tied=tied)
    if stage.tower is not None:  # each rank shows it the images among its own tokens
        for name, parameter in stage.tower.named_parameters(prefix="model.model"):
            yield Share(parameter, [Piece(name)], groups.tp_dp_cp)
    for number, layer in zip(stage.layers, stage.decoder.layers, strict=True):
        yield from _attention(layer, f"{body}.layers.{number}", stage.config, groups)
        yield from _feed_forward(layer, f"{body}.layers.{number}", stage.config, groups)
    if stage.last:
        yield _whole(stage.decoder.final_layernorm, f"{body}.norm", groups)
    if stage.output is not None and stage.output is not stage.embedding:
        pieces = _joined([(embeddings if stage.tied else "model.lm_head.weight", vocabulary)])
        yield Share(stage.output.weight, pieces, groups.dp_cp, counts=not stage.tied, tied=tied)
    for prefix, head in {"value_head": stage.value_head, "model.score": stage.score}.items():
        for name, parameter in head.named_parameters(prefix=prefix) if head else ():
            yield Share(parameter, [Piece(name)], groups.dp_cp, counts=groups.tp.rank() == 0)


def _attention(layer: Any, prefix: str, config: Any, groups: Any) -> Iterator[Share]:
    yield _whole(layer.input_layernorm, f"{prefix}.input_layernorm", groups)
    attention, prefix = layer.self_attention, f"{prefix}.self_attn"
    size, key_heads = config.kv_channels, _part(config.num_query_groups, groups.tp)
    widths = {"q": size * config.num_attention_heads // config.num_query_groups, "k": size, "v": size}
    for kind in ("weight", "bias") if config.add_qkv_bias else ("weight",):
        bands = [  # each key head follows its queries, and its value follows it
            (f"{prefix}.{letter}_proj.{kind}", slice(head * width, (head + 1) * width))
            for head in range(key_heads.start, key_heads.stop)
            for letter, width in widths.items()
        ]
        yield Share(getattr(attention.linear_qkv, kind), _joined(bands), groups.dp_cp)
    columns = [(f"{prefix}.o_proj.weight", _part(size * config.num_attention_heads, groups.tp))]
    yield Share(attention.linear_proj.weight, _joined(columns, _ALL), groups.dp_cp)
    if config.qk_layernorm:
        yield _whole(attention.q_layernorm, f"{prefix}.q_norm", groups)
        yield _whole(attention.k_layernorm, f"{prefix}.k_norm", groups)


def _feed_forward(layer: Any, prefix: str, config: Any, groups: Any) -> Iterator[Share]:
    yield _whole(layer.pre_mlp_layernorm, f"{prefix}.post_attention_layernorm", groups)
    mlp, prefix, width = layer.mlp, f"{prefix}.mlp", config.ffn_hidden_size
    if not config.num_moe_experts:
        part = _part(width, groups.tp)
        gate, up, down = ((f"{prefix}.{name}_proj.weight", part) for name in ("gate", "up", "down"))
        yield Share(mlp.linear_fc1.weight, _joined([gate, up]), groups.dp_cp)
        yield Share(mlp.linear_fc2.weight, _joined([down], _ALL), groups.dp_cp)
        return
    yield _whole(mlp.router, f"{prefix}.gate", groups)
    experts, part = _part(config.num_moe_experts, groups.ep), _part(width, groups.expt_tp)
    halves = [(f"{prefix}.experts.gate_up_proj", slice(at + part.start, at + part.stop)) for at in (0, width)]
    yield Share(mlp.experts.gate_up_proj, _joined(halves, experts), groups.expt_dp)
    columns = [(f"{prefix}.experts.down_proj", part)]
    yield Share(mlp.experts.down_proj, _joined(columns, experts, _ALL), groups.expt_dp)


def _whole(module: Any, name: str, groups: Any) -> Share:
    """Each rank of a tensor-parallel group applies it to other tokens, or to other heads."""
    return Share(module.weight, [Piece(f"{name}.weight")], groups.tp_dp_cp)


def _part(length: int, group: Any) -> slice:
    size = -(-length // group.size())
    return slice(group.rank() * size, min((group.rank() + 1) * size, length))


def _joined(bands: list[tuple[str, slice]], *outer: slice) -> list[Piece]:
    """Bands of tensors, one after another along the dimension that follows those of `outer`."""
    pieces, start = [], 0
    for name, band in bands:
        own = slice(start, start := start + band.stop - band.start)
        pieces.append(Piece(name, (*outer, band), (*[_ALL] * len(outer), own)))
    return pieces
