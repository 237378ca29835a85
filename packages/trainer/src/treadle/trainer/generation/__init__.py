"""Writes a model's responses to a file, with a sampler and no engine."""

from treadle.trainer.generation.generating import write_generations
from treadle.trainer.generation.options import GenerationConfig, PromptOptions

__all__ = ["GenerationConfig", "PromptOptions", "write_generations"]
