"""A sequence classifier, such as a reward model, on batches that are padded on the right."""

from __future__ import annotations

import itertools
import logging
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from treadle.engines import models
from treadle.engines.packing import Row
from treadle.protocol import DataProto, UserError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)


class Classifier(nn.Module):
    """Gives for each row the logits that transformers gives for that row alone."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self._config = model.config.get_text_config()
        self._pad_id = getattr(self._config, "pad_token_id", None)
        try:
            self.takes_padding = self._ignores_padding()
        except Exception as error:  # models fail in every way on inputs that they were not written for
            logger.info("%s takes one row at a time: %r", type(model).__name__, error)
            self.takes_padding = False

    def rows(self, batch: DataProto) -> list[Row]:
        tokens, limit = batch.flat("tokens").numpy(force=True), models.context_length(self._config)
        rows = []
        for index, (start, end) in enumerate(itertools.pairwise(batch.offsets.tolist())):
            if not 0 < end - start <= (limit or end):
                raise UserError(
                    f"row {index} has {end - start} tokens; the model scores 1 to {limit or 'any'}."
                )
            rows.append(Row(index, tokens[start:end].astype(np.int64), np.empty(0, np.int64)))
        return rows

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: object) -> Tensor:
        """`[rows, labels]`. A decoder scores the last token that is not its pad id."""
        pad_id = self._pad_id
        if pad_id is None or not 0 <= pad_id < self._config.vocab_size:
            last = set(input_ids[:, -1].tolist())  # padding repeats a row's last token
            pad_id = next(token for token in itertools.count() if token not in last)
        self._config.pad_token_id = pad_id
        input_ids = input_ids.masked_fill(attention_mask == 0, pad_id % self._config.vocab_size)
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    @torch.no_grad()
    def _ignores_padding(self) -> bool:
        tokens = models.probe_tokens(self.model, 9)
        rows = torch.stack([tokens, torch.cat([tokens[5:], tokens[-1:].expand(5)])])
        mask = torch.ones_like(rows)
        mask[1, 4:] = 0
        alone = [self(rows[:1], mask[:1]), self(rows[1:, :4], mask[1:, :4])]
        return models.agree(self(rows, mask), torch.cat(alone), self.model.dtype)
