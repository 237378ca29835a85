"""vLLM and SGLang as samplers."""

from treadle.rollout.servers.opening import open_servers
from treadle.rollout.servers.process import PLUGIN_PATH
from treadle.rollout.servers.stored import load_stored

__all__ = ["PLUGIN_PATH", "load_stored", "open_servers"]
