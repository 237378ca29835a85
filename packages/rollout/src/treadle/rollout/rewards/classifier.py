"""Scores a conversation with a sequence classifier, which has a tokenizer of its own."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jinja2
import transformers

from treadle.engines import models
from treadle.protocol import UserError, option
from treadle.rollout.remote import Remote, RemoteFailure
from treadle.rollout.rewards.options import RewardFailure, Score

Logits = Callable[[list[int]], Awaitable[Sequence[float]]]  # one for each label, from token ids


@dataclass(frozen=True, kw_only=True)
class ClassifierOptions:
    """The reward model that the reward `classifier` runs."""

    path: str | None = option(None, "A sequence classifier's hub id or folder.", path=True)
    label: str | None = option(
        None, "The label whose probability is the score. With one label, its logit is."
    )
    backend: Literal["engine", "vllm", "sglang"] = option("engine", "What runs it; engine is treadle's own.")
    url: str | None = option(None, "The root of the vLLM or SGLang server.")
    concurrency: int = option(64, "The most responses that it is given at once.", ge=1)
    trust_remote_code: bool = option(False, "Allow Python code that comes with the model to run.")

    def __post_init__(self) -> None:
        if (self.backend == "engine") == bool(self.url):
            raise ValueError("url goes with the backend vllm or sglang, and each of those needs one")

    def remote(self) -> Remote:
        return Remote(f"{str(self.url).rstrip('/')}/classify", concurrency=self.concurrency, timeout=300)


class Classifier:
    """A conversation that is too long for the model loses its start."""

    def __init__(self, options: ClassifierOptions, logits: Logits) -> None:
        if not options.path:
            raise UserError("classifier.path: the reward classifier needs a model.")
        trust = {"trust_remote_code": options.trust_remote_code}
        try:
            config = transformers.AutoConfig.from_pretrained(options.path, **trust)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                options.path, truncation_side="left", **trust
            )
        except (OSError, ValueError) as error:
            raise UserError(f"classifier.path: cannot load {options.path}: {error}") from None
        labels = [config.id2label[index] for index in range(config.num_labels)]
        if options.label not in labels and (options.label or len(labels) > 1):
            raise UserError(f"classifier.label: set it to one of {', '.join(labels)}.")
        self._label = labels.index(options.label) if options.label else 0
        self._labels = len(labels)
        self._longest = min(models.context_length(config) or 2**31, self._tokenizer.model_max_length)
        self._logits = logits

    async def score(self, *, messages: Sequence[dict[str, Any]], **_: Any) -> Score:
        try:
            tokens = conversation_tokens(self._tokenizer, messages, self._longest)
        except ValueError as error:
            raise RewardFailure(str(error)) from None
        logits = await self._logits(tokens)
        if len(logits) != self._labels or not all(map(math.isfinite, logits)):
            raise RewardFailure(f"the classifier has {self._labels} labels, and gave {logits!r:.100}")
        if len(logits) == 1:
            return {"score": logits[0]}
        weights = [math.exp(logit - max(logits)) for logit in logits]
        return {"score": weights[self._label] / sum(weights), "logit": logits[self._label]}


def conversation_tokens(
    tokenizer: Any, messages: Sequence[dict[str, Any]], limit: int | None = None
) -> list[int]:
    """What a reward model reads, in training and in use."""
    if templated := bool(tokenizer.chat_template):
        try:
            text = tokenizer.apply_chat_template(list(messages), tokenize=False)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the classifier's chat template fails: {error}") from None
    else:  # a response that continues a text starts with its own space
        parts = [message.get("content") or "" for message in messages]
        text = parts[0] + "".join(part if part[:1] in " \n.,;:!?'" else f"\n{part}" for part in parts[1:])
    options = {"add_special_tokens": not templated, "truncation": bool(limit), "max_length": limit}
    return tokenizer(text, verbose=False, **options)["input_ids"]


async def served_logits(backend: str, remote: Remote, tokens: list[int]) -> Sequence[float]:
    body = {"input": tokens, "use_activation": False} if backend == "vllm" else {"input_ids": tokens}
    try:
        answer = await remote.post(body)
    except RemoteFailure as failure:
        raise RewardFailure(str(failure)) from None
    match answer:
        case {"data": [{"probs": [*logits]}]} | {"embedding": [*logits]}:
            return logits
    raise RewardFailure(f"the classifier's server gave no scores: {answer!r:.300}")
