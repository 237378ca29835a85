"""From files to tokenised prompts, in the order of training."""

from treadle.trainer.data.inputs import Inputs, longest_conversation, read_inputs, read_tokenizer
from treadle.trainer.data.order import PromptOrder
from treadle.trainer.data.prompts import Prompt

__all__ = ["Inputs", "Prompt", "PromptOrder", "longest_conversation", "read_inputs", "read_tokenizer"]
