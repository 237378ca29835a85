"""The section `data`, for prompts, for chats to imitate and for pairs."""

from dataclasses import dataclass
from typing import Any, Literal

from treadle.protocol import UserError, option
from treadle.trainer.config.rows import Rows, as_sources

Source = str | Rows
Sources = Source | tuple[Source, ...]


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The prompts."""

    train: Sources = option(
        ..., "A .jsonl, .json, .parquet or .csv file or URL, a hub id, or a list of them.", path=True
    )
    val: Sources | None = option(None, "Held-out prompts, in the same forms.", path=True)
    weights: tuple[float, ...] = option(
        (), "The share of the draws that each source of data.train gets; by default, its share of the rows."
    )
    prompt_key: str = option("prompt", "The column with the text or the chat messages.")
    prompt_template: str | None = option(
        None, "The user's text, in which {NAME} stands for the row's column, and {{ and }} for braces."
    )
    system_prompt: str | None = option(None, "A system message for each row that has none.")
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

    def __post_init__(self) -> None:
        for split in ("train", "val"):
            object.__setattr__(self, split, as_sources(f"data.{split}", getattr(self, split)))
        if self.weights and len(self.weights) != (count := len(self.sources("train"))):
            raise UserError(
                f"data.weights: there are {len(self.weights)}, for {count} sources in data.train."
            )
        if not all(weight > 0 for weight in self.weights):
            raise UserError(
                "data.weights: each must be above 0. Take a source out of data.train to leave it out."
            )
        if self.raw_text and self.system_prompt is not None:
            raise UserError(
                "data.system_prompt: data.raw_text has no messages. Put it in data.prompt_template."
            )

    def sources(self, split: str) -> tuple[Source, ...]:
        sources = getattr(self, split) or ()
        return sources if isinstance(sources, tuple) else (sources,)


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
