"""The section `data`, for prompts, for chats to imitate and for pairs."""

from dataclasses import dataclass
from typing import Any, Literal

from treadle.protocol import option

Sources = str | tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The prompts."""

    train: Sources = option(
        ..., "A .jsonl, .json, .parquet or .csv file or URL, a hub id, or a list of them.", path=True
    )
    val: Sources | None = option(None, "Held-out prompts, in the same forms.", path=True)
    prompt_key: str = option("prompt", "The column with the text or the chat messages.")
    answer_key: str | None = option(
        None, "The column with the answer; null is reward_model.ground_truth, else answer."
    )
    shuffle: bool = option(True, "Take the prompts in a new order each epoch.")
    epochs: int | None = option(
        None, "Stop after this many passes; null is 1, or with run.steps no limit.", ge=1
    )
    max_prompt_tokens: int | None = option(
        None, "The longest prompt; null is what leaves room for the response in the model's context.", ge=1
    )
    overlong: Literal["error", "drop"] = option("error", "What to do about a longer prompt.")
    chat_template: str | None = option(
        None, "A Jinja template, or its file, to replace the tokenizer's.", path=True
    )
    chat_template_kwargs: dict[str, Any] = option(
        dict, "Variables for the template, such as enable_thinking."
    )
    raw_text: bool = option(
        False, "Give text prompts to the model as they are, not as a user's chat message."
    )


@dataclass(frozen=True, kw_only=True)
class ExampleOptions(DataOptions):
    """Prompts that come with their responses."""

    max_prompt_tokens: int | None = option(None, "The most tokens before the first trained one.", ge=1)
    max_tokens: int | None = option(None, "The longest example; null is the model's context.", ge=2)
    overlong: Literal["error", "drop"] = option("error", "What to do about a longer example.")


@dataclass(frozen=True, kw_only=True)
class ChatOptions(ExampleOptions):
    """Chats, or prompts and answers, to imitate."""

    answer_key: str | None = option(
        None, "The column with the response; null is completion, else response, else answer."
    )
    messages_key: str = option(
        "messages", "The column with a whole chat, which is read unless answer_key is set."
    )


@dataclass(frozen=True, kw_only=True)
class PairOptions(ExampleOptions):
    """Pairs of a better and a worse response."""

    chosen_key: str = option("chosen", "The column with the better response, or the whole chat with it.")
    rejected_key: str = option("rejected", "The same for the worse one.")
