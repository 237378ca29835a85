"""vLLM and SGLang as samplers."""

from treadle.rollout.servers.opening import open_servers
from treadle.rollout.servers.process import PLUGIN_PATH

__all__ = ["PLUGIN_PATH", "open_servers"]
