"""What plays an episode of several turns, and its limits."""

from dataclasses import dataclass
from typing import Literal

from treadle.protocol import option
from treadle.rollout.rewards import Function


@dataclass(frozen=True, kw_only=True)
class AgentOptions:
    """Episodes of several turns. rollout.max_tokens bounds what the model writes in all of them together."""

    tools: tuple[Function, ...] = option(
        (),
        "Typed functions, as file.py:name or package.module:name, or the built-in python and shell.",
        path=True,
    )
    mcp: tuple[str, ...] = option((), "MCP servers whose tools are offered: URLs, or command lines.")
    environment: Function | None = option(None, "A class with reset and step.", path=True)
    function: Function | None = option(
        None, "Runs your own agent against an OpenAI-compatible URL, and returns its reward.", path=True
    )
    max_turns: int = option(16, "The most replies of the model in an episode.", ge=1)
    turn_tokens: int | None = option(None, "The most tokens in one reply; null is all that are left.", ge=1)
    context_tokens: int | None = option(None, "The longest conversation; null is the model's context.", ge=2)
    timeout: float = option(3600.0, "The seconds after which an episode counts as failed.", gt=0)
    concurrency: int = option(1024, "The most episodes that a sampler's process plays at once.", ge=1)
    max_calls: int = option(16, "The most tool calls of one reply that are run, all at once.", ge=1)
    tool_timeout: float = option(60.0, "The seconds after which a tool's answer is an error.", gt=0)
    output_chars: int = option(8000, "A longer answer of a tool or environment loses its middle.", ge=2)
    call_format: Literal["auto", "hermes", "qwen3_coder", "glm", "llama", "mistral", "harmony"] = option(
        "auto", "How the model writes calls; auto is the one that reads what its chat template writes."
    )
    keep_reasoning: bool = option(
        True,
        "Earlier reasoning stays in view after a user's message; false leaves that to the chat template.",
    )

    def __post_init__(self) -> None:
        if self.function and (self.tools or self.mcp or self.environment):
            raise ValueError(
                "function brings its own tools and loop, so leave out tools, mcp and environment"
            )

    @property
    def enabled(self) -> bool:
        return bool(self.tools or self.mcp or self.gives_reward)

    @property
    def gives_reward(self) -> bool:
        return bool(self.environment or self.function)
