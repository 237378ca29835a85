"""What treadle needs to know of a sequence classifier: which part is its head, and what that reads."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import TYPE_CHECKING

import torch
from torch import nn

from treadle.engines.models.probing import agree, probe_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)


def head_of(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """The parameters that a language model of the same family may lack."""
    body = set(model.base_model.parameters())
    return {name: p for name, p in model.named_parameters() if p not in body or ".pooler." in name}


def start_head(model: PreTrainedModel, names: Collection[str]) -> None:
    """Gives these parameters the same values in every process and every precision."""
    with torch.device("meta"):
        whole = type(model)(model.config)  # a rank may hold only a part of each
    generator = torch.Generator().manual_seed(0)
    spread = getattr(model.config.get_text_config(), "initializer_range", 0.02)
    for name in sorted(names):
        path, _, leaf = name.rpartition(".")
        values = torch.full(whole.get_parameter(name).shape, float(leaf == "weight"), device="cpu")
        if values.dim() > 1:
            values.normal_(0, spread, generator=generator)
        setattr(model.get_submodule(path), leaf, nn.Parameter(values.to(model.get_parameter(name).dtype)))


@torch.no_grad()
def scores_last_token(model: PreTrainedModel) -> bool:
    """Whether the logits are the layer `score` on the last hidden state, as in transformers' decoders."""
    if not hasattr(model, "score"):
        return False
    inputs = {"input_ids": probe_tokens(model, 6)[None], "use_cache": False}
    try:
        ours = model.score(model.base_model(**inputs).last_hidden_state)[:, -1]
        return agree(ours, model(**inputs).logits, model.dtype)
    except Exception as error:  # models fail in every way on inputs that they were not written for
        logger.info("%s scores in its own way: %r", type(model).__name__, error)
        return False
