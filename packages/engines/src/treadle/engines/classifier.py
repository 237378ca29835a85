"""A sequence classifier, such as a reward model: packed if it reads only its last token, or else padded."""

from __future__ import annotations

import itertools
import logging
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.engines import models
from treadle.engines.packing import Row
from treadle.protocol import DataProto, UserError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

logger = logging.getLogger(__name__)


def rows_to_score(batch: DataProto, config: PreTrainedConfig, *, packed: bool) -> list[Row]:
    """A row's score is that at its last source. The others, under `loss_mask`, count in the experts' load.

    As in transformers, a decoder scores the last token that is not its pad id.
    """
    tokens, limit = batch.flat("tokens").numpy(force=True), models.context_length(config)
    mask = batch.flat("loss_mask").numpy(force=True) if "loss_mask" in batch else np.zeros(len(tokens), bool)
    pad_id = getattr(config.get_text_config(), "pad_token_id", None)
    rows = []
    for index, (start, end) in enumerate(itertools.pairwise(batch.offsets.tolist())):
        if not 0 < end - start <= (limit or end):
            raise UserError(f"row {index} has {end - start} tokens; the model scores 1 to {limit or 'any'}.")
        own = tokens[start:end].astype(np.int64)
        last = np.flatnonzero(own != pad_id).max(initial=0) if packed else len(own) - 1
        rows.append(Row(index, own[: last + 1], np.append(np.flatnonzero(mask[start : start + last]), last)))
    return rows


class Classifier(nn.Module):
    """Gives for each row the logits that transformers gives for that row alone."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        # A block that is recomputed would add to a cache twice.
        self._no_cache = {"use_cache": False} if hasattr(model.config.get_text_config(), "use_cache") else {}
        for parameter in models.head_of(model).values():
            parameter.requires_grad_()  # also beside an adapter
        try:
            self.takes_padding = models.packs(model) or self._ignores_padding()
        except Exception as error:  # models fail in every way on inputs that they were not written for
            logger.info("%s takes one row at a time: %r", type(model).__name__, error)
            self.takes_padding = False

    def forward(self, sources: Tensor | slice = slice(None), **inputs: Any) -> Tensor:
        """`[sources, labels]`, or all positions. In a padded batch, each has the logits of its row."""
        if models.packs(self.model):
            return self.model.score(self.model.base_model(**inputs).last_hidden_state[0, sources])
        tokens = inputs["input_ids"]
        logits = self._padded(tokens, inputs.get("attention_mask", torch.ones_like(tokens)))
        return logits.repeat_interleave(tokens.shape[1], 0)[sources]

    def _padded(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """A decoder finds the end of a row by its pad id, so one that has none gets one for this pass."""
        config = self.model.config.get_text_config()
        pad_id = declared = getattr(config, "pad_token_id", None)
        if pad_id is None or not 0 <= pad_id < config.vocab_size:
            last = set(tokens[:, -1].tolist())  # padding repeats a row's last token
            pad_id = next(token for token in itertools.count() if token not in last)
        config.pad_token_id = pad_id
        try:
            tokens = tokens.masked_fill(mask == 0, pad_id % config.vocab_size)
            return self.model(input_ids=tokens, attention_mask=mask, **self._no_cache).logits
        finally:
            config.pad_token_id = declared

    @torch.no_grad()
    def _ignores_padding(self) -> bool:
        tokens = models.probe_tokens(self.model, 9)
        rows = torch.stack([tokens, torch.cat([tokens[5:], tokens[-1:].expand(5)])])
        mask = torch.ones_like(rows)
        mask[1, 4:] = 0
        alone = [self._padded(rows[:1], mask[:1]), self._padded(rows[1:, :4], mask[1:, :4])]
        return models.agree(self._padded(rows, mask), torch.cat(alone), self.model.dtype)
