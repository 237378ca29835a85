"""All that a run reads before it loads weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.engines import models
from treadle.protocol import Metrics, UserError
from treadle.trainer.config import Config, DataOptions, RunConfig
from treadle.trainer.data.order import PromptOrder
from treadle.trainer.data.prompts import Kind, PromptMaker
from treadle.trainer.data.store import Maker, Store

_LONGEST_CONVERSATION = 32_768  # for a model whose context has no limit


@dataclass(frozen=True)
class Inputs:
    tokenizer: Any
    train: PromptOrder
    val: Sequence[Any]  # prompts, or examples
    longest: int  # no prompt and its response have more tokens
    dropped: Metrics  # how many prompts were too long
    processor: models.ImageProcessor | None = None  # if the model takes images
    kinds: Sequence[Kind] = ()  # of the prompts


def read_tokenizer(config: RunConfig) -> Any:
    _check_model(config)  # its errors are the clearer ones
    tokenizer = models.load_tokenizer(config.model)
    _set_chat_template(tokenizer, config.data)
    if config.classifies and not tokenizer.pad_token:  # transformers scores a batch only with one
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def longest_conversation(config: Config) -> int:
    """The most tokens in a row of an agent's episode."""
    context, asked = models.context_length(models.load_config(config.model)), config.agent.context_tokens
    if asked and context and asked > context:
        raise UserError(f"agent.context_tokens: {asked:,} is over the model's context of {context:,}.")
    return asked or context or _LONGEST_CONVERSATION


def read_inputs(
    config: Config,
    columns: Sequence[str],
    say: Callable[[str], None],
    *,
    needs_answer: bool,
    tokenizer: Any = None,
    tools: Sequence[dict[str, Any]] = (),
) -> Inputs:
    tokenizer, agent = tokenizer or read_tokenizer(config), config.agent.enabled
    context = (
        longest_conversation(config) if agent else models.context_length(models.load_config(config.model))
    )
    sees = models.takes_images(models.load_config(config.model))
    processor = models.ImageProcessor(config.model) if sees else None
    cache = config.rollout.cache_tokens
    makers, rooms = {}, {}
    for split, sampling in (("train", config.rollout), ("val", config.validation_sampling)):
        rooms[split] = None if agent else sampling.max_tokens
        makers[split] = PromptMaker(
            *(config.data, tokenizer, context, rooms[split]),
            cache=cache,
            columns=columns if split == "train" else (),
            needs_answer=needs_answer,
            tools=tools,
            processor=processor,
        )
    order, stores, dropped = read_splits(config, makers, say)
    sizes = [store.longest + (rooms[split] or 1) for split, store in stores.items() if store]
    longest = context if agent and context else max(sizes)
    if cache and cache < longest:
        raise UserError(
            f"rollout.cache_tokens: {cache:,} cannot hold the longest prompt and response ({longest:,})."
        )
    kinds = [kind for maker in makers.values() for kind in maker.kinds()]
    return Inputs(tokenizer, order, stores["val"], longest, dropped, processor, kinds)


def read_splits(
    config: RunConfig, makers: Mapping[str, Maker[Any]], say: Callable[[str], None]
) -> tuple[PromptOrder, dict[str, Store[Any]], Metrics]:
    """The order of training, the rows of each split, and how many were too long."""
    stores, dropped, options = {}, {}, config.data
    for split, maker in makers.items():
        store = stores[split] = Store(options, split, maker)
        if count := store.dropped:
            say(f"data.{split}: dropped {count:,} overlong {maker.noun} of {count + len(store):,}.")
            dropped[f"data/{split}/overlong_dropped"] = float(count)
    shares = list(zip(stores["train"].counts, options.weights, strict=False))
    return (
        PromptOrder(stores["train"], shuffle=options.shuffle, seed=config.run.seed, shares=shares),
        stores,
        dropped,
    )


def _check_model(config: RunConfig) -> None:
    """Refuses keys that are for another kind of model."""
    model, found = config.model, models.load_config(config.model, classifier=config.classifies)
    backend = config.sampler.backend if config.sampler else "native"
    if not models.takes_images(found):
        for name in ("freeze_vision", "image_options"):
            if getattr(model, name):
                raise UserError(f"model.{name}: this has no effect, as treadle gives {model.path} only text.")
    elif isinstance(config, Config) and config.agent.enabled:
        raise UserError(f"agent: {model.path} is a vision-language model, which takes single turns only.")
    elif backend == "sglang" and found.model_type == "idefics3":
        raise UserError(f"rollout.backend: SGLang does not serve {model.path}. Set it to native or vllm.")
    if model.has_adapter and not config.classifies:
        adapter = models.Adapter(models.empty_model(model), model)
        if adapter.on_tied_head and backend != "native":
            raise UserError(
                f"rollout.backend: {backend} ties the output layer to the embeddings, so it "
                "cannot follow an adapter on that layer. Set it to native."
            )
    if not models.has_experts(found):
        keys = {
            f"{name}.router_aux_coef": getattr(part, "router_aux_coef", 0)
            for name, part in vars(config).items()
        }
        for key, value in (
            keys | {"rollout.router_replay": config.sampler and config.sampler.router_replay}
        ).items():
            if value:
                raise UserError(f"{key}: this has no effect, as {config.model.path} has no experts.")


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
