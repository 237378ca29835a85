"""All that a run reads before it loads weights."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.engines import models
from treadle.protocol import Metrics, UserError
from treadle.trainer.config import Config, DataOptions
from treadle.trainer.data.order import PromptOrder
from treadle.trainer.data.prompts import Prompt, PromptMaker


@dataclass(frozen=True)
class Inputs:
    tokenizer: Any
    train: PromptOrder
    val: list[Prompt]
    longest: int  # the most tokens in a prompt and its response
    dropped: Metrics  # how many prompts were too long


def read_inputs(
    config: Config, columns: Sequence[str], say: Callable[[str], None], *, needs_answer: bool
) -> Inputs:
    context = models.context_length(models.load_config(config.model))
    tokenizer = models.load_tokenizer(config.model)
    _set_chat_template(tokenizer, config.data)
    maker = PromptMaker(config.data, tokenizer, context, needs_answer=needs_answer)
    prompts, dropped, longest = {}, {}, 0
    for split, sampling in (("train", config.rollout), ("val", config.validation_sampling)):
        prompts[split], count = maker.read(split, sampling.max_tokens, columns if split == "train" else ())
        longest = max([longest, *(len(prompt.tokens) + sampling.max_tokens for prompt in prompts[split])])
        if count:
            say(f"data.{split}: dropped {count:,} overlong prompts of {count + len(prompts[split]):,}.")
            dropped[f"data/{split}/overlong_dropped"] = float(count)
    if (cache := config.rollout.cache_tokens) and cache < longest:
        raise UserError(
            f"rollout.cache_tokens: {cache:,} cannot hold the longest prompt and response ({longest:,})."
        )
    order = PromptOrder(prompts["train"], shuffle=config.data.shuffle, seed=config.run.seed)
    return Inputs(tokenizer, order, prompts["val"], longest, dropped)


def _set_chat_template(tokenizer: Any, options: DataOptions) -> None:
    """The tokenizer keeps it, so that the exported model has the template that it was trained with."""
    template = options.chat_template
    if template and "{{" not in template:
        try:
            template = Path(template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"data.chat_template: this is no Jinja template, and no readable file: {error}"
            ) from None
    tokenizer.chat_template = template or tokenizer.chat_template
    for name in options.chat_template_kwargs:
        if not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template or "")):
            raise UserError(f"data.chat_template_kwargs.{name}: the chat template never reads this variable.")
