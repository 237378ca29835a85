"""From files to tokenised prompts, in the order of training."""

from treadle.trainer.data.inputs import Inputs, read_inputs
from treadle.trainer.data.order import PromptOrder
from treadle.trainer.data.prompts import Prompt

__all__ = ["Inputs", "Prompt", "PromptOrder", "read_inputs"]
