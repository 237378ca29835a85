"""Puts treadle's attention into a transformers model, if the model can take it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor

from treadle.engines.models.probing import agree, probe_tokens
from treadle.engines.models.vision import takes_images
from treadle.kernels import Segments, attention

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_NAME = "treadle"

# `kernels.attention` with its segments filled in: (q, k, v, *, scale, window, softcap) -> output.
Attend = Callable[..., Tensor]


def packs(model: PreTrainedModel) -> bool:
    """Whether `model` runs on `packed_inputs`. If not, it takes padded batches."""
    return _text_config(model)._attn_implementation == _NAME


def packed_inputs(tokens: Tensor, positions: Tensor, attend: Attend) -> dict[str, Any]:
    """The model's arguments for one flat row of tokens, where `attend` knows what each may see."""
    positions = positions.unsqueeze(-2)  # they may have three axes
    return {"input_ids": tokens[None], "position_ids": positions, "use_cache": False, "attend": attend}


def single_row(model: PreTrainedModel, tokens: Tensor) -> dict[str, Any]:
    """The model's arguments for one sequence, whether or not it packs."""
    if not packs(model):
        return {"input_ids": tokens[None], "use_cache": False}
    positions = torch.arange(len(tokens), device=tokens.device)
    segments = Segments.from_counts(positions, [len(tokens)], [len(tokens)], tokens.device)
    return packed_inputs(tokens, positions, functools.partial(attention, segments=segments))


@torch.no_grad()
def cache_bytes_per_token(model: PreTrainedModel) -> int:
    """The keys and values that a token leaves in all layers; an upper estimate if `model` does not pack."""
    if not packs(model):
        config = model.config.get_text_config()
        width = model.get_input_embeddings().weight.shape[1]
        return 2 * width * max(getattr(config, "num_hidden_layers", 1), 1) * model.dtype.itemsize
    inputs, sizes = single_row(model, probe_tokens(model, 1)), []

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        sizes.append(k.nbytes + v.nbytes)
        return inputs["attend"](q, k, v, **options)

    model(**inputs | {"attend": attend})
    return sum(sizes)


def keep_soft_cap(model: PreTrainedModel) -> None:
    """transformers' default attention ignores it."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")


def plug_in_attention(model: PreTrainedModel) -> None:
    """Switches `model` to packed inputs if attention alone mixes its tokens, in a way that we cover."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if not model._can_set_attn_implementation() or not layer_types <= {"full_attention", "sliding_attention"}:
        return
    transformers.AttentionInterface.register(_NAME, torch.compiler.disable(_attention))
    plain = _text_config(model)._attn_implementation
    try:
        _try_packing(model)
    except Exception as error:  # models fail in every way on inputs that they were not written for
        logger.info("%s takes padded batches: %r", type(model).__name__, error)
        _use(model, plain)


def _text_config(model: PreTrainedModel) -> Any:
    return model.config.text_config if takes_images(model.config) else model.config


def _use(model: PreTrainedModel, name: str) -> None:
    """A vision tower keeps its own attention."""
    model.set_attn_implementation({"text_config": name} if takes_images(model.config) else name)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    extra = [name for name, value in others.items() if isinstance(value, Tensor) and name != "position_ids"]
    if extra or attention_mask is not None:
        raise NotImplementedError(f"attention with {extra or 'a mask of its own'}")
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))  # [tokens, heads, size]
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return attend(q, k, v, scale=scale, window=sliding_window, softcap=softcap)[None], None


@torch.no_grad()
def _try_packing(model: PreTrainedModel) -> None:
    """Raises unless two rows that share a prefix give the same outputs packed as apart."""

    def outputs(**inputs: Any) -> Tensor:
        """`[tokens, features]`. A classifier has logits for only one token, so it shows its states."""
        if not hasattr(model, "score"):
            return model(**inputs).logits[0]
        wanted = inputs.pop("logits_to_keep", slice(None))
        return model.base_model(**inputs).last_hidden_state[0, wanted]

    tokens = probe_tokens(model, 9)
    rows = [[0, 1, 2, 3, 4, 5], [0, 1, 6, 7, 8]]
    first, second = (outputs(input_ids=tokens[None, row], use_cache=False) for row in rows)
    segments = Segments.from_counts(
        torch.tensor([0, 1, *rows[0], *rows[1]]), [2, 6, 5], [2, 4, 3], tokens.device
    )
    positions = torch.tensor([0, 1, 2, 3, 4, 5, 2, 3, 4], device=tokens.device)
    windows = []

    def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None, **options: Any) -> Tensor:
        windows.append(window)
        return attention(q, k, v, segments, window=window, **options)

    _use(model, _NAME)
    kept = torch.arange(1, 9, device=tokens.device)
    packed = outputs(**packed_inputs(tokens, positions, attend), logits_to_keep=kept)
    if not agree(packed, torch.cat([first[1:], second[2:]]), model.dtype):
        raise NotImplementedError("packed rows give other logits")

    # Rounding can hide a small leak between rows, but nothing hides a NaN.
    def poison(_: torch.nn.Module, __: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, kept[1:5], torch.nan)

    with model.get_input_embeddings().register_forward_hook(poison):
        if outputs(**packed_inputs(tokens, positions, attend))[6:].isnan().any():
            raise NotImplementedError("one row leaks into the next")

    # A short input shows neither of these.
    config = model.config.get_text_config()
    if len(windows) < 2 * config.num_hidden_layers:
        raise NotImplementedError("a layer without attention")
    types = getattr(config, "layer_types", None)
    slides = "sliding_attention" in types if types else getattr(config, "sliding_window", None)
    if bool(slides) != any(windows):
        raise NotImplementedError("a window that the mask alone applies")
