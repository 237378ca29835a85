"""From files to tokenised prompts, in the order of training."""

from treadle.trainer.data.conversations import Conversations
from treadle.trainer.data.examples import Example, read_examples
from treadle.trainer.data.inputs import Inputs, longest_conversation, read_inputs, read_tokenizer
from treadle.trainer.data.order import PromptOrder
from treadle.trainer.data.prompts import Prompt

__all__ = [
    "Conversations",
    "Example",
    "Inputs",
    "Prompt",
    "PromptOrder",
    "longest_conversation",
    "read_examples",
    "read_inputs",
    "read_tokenizer",
]
