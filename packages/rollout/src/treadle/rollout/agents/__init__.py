"""Episodes of several turns: with tools, in an environment, or played by somebody else's agent."""

from treadle.rollout.agents.agent import Agent, Task, Trajectory
from treadle.rollout.agents.chat import Chat, Message
from treadle.rollout.agents.options import AgentOptions

__all__ = ["Agent", "AgentOptions", "Chat", "Message", "Task", "Trajectory"]
