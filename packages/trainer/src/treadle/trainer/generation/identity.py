"""All that a file of generations depends on, so that a resumed one is of one piece."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from treadle.protocol import Sampling
from treadle.trainer import shipping
from treadle.trainer.config import as_plain
from treadle.trainer.data import Prompt
from treadle.trainer.generation.options import GenerationConfig

_MODEL_FILES = ("*.safetensors", "*.bin", "*config.json")
_PROBES, _PROBE_BYTES = 256, 2**14  # of each such file
# They change the speed or the place of the work, and not its result.
_FREE = ("compile", "trust_remote_code", "workers", "concurrency", "batch_size", "timeout", "tool_timeout")


def identity_of(config: GenerationConfig, prompts: Iterable[Prompt]) -> dict[str, Any]:
    plain = as_plain(config)
    identity = {"run.seed": config.run.seed, "data.answer_key": config.data.answer_key}
    for name in ("n", *(declared.name for declared in fields(Sampling))):
        identity[f"rollout.{name}"] = plain["rollout"][name]
    for section in ("model", "reward", "agent", "judge", "classifier"):
        identity |= {f"{section}.{key}": value for key, value in plain[section].items() if key not in _FREE}
    rows = (prompt.identity + repr((prompt.data_source, prompt.row)).encode() for prompt in prompts)
    code = sorted(source.digest for source in shipping.sources_of([config.reward, config.agent]))
    return identity | {
        "the digest of the data's rows and tokens": _digest(rows),
        "the digest of the model's files": _digest(_probes(config.model.path, config.model.lora_adapter)),
        "the digest of the reward's and the agent's code": _digest(code),
    }


def _probes(*folders: str | None) -> Iterable[bytes]:
    """Pieces from all over the files. They notice a model that is trained further, and are quick to read."""
    for folder in filter(None, folders):
        for file in sorted(file for pattern in _MODEL_FILES for file in Path(folder).glob(pattern)):
            size = file.stat().st_size
            with file.open("rb") as stream:
                for start in range(0, size, max(size // _PROBES, _PROBE_BYTES)):
                    yield os.pread(stream.fileno(), _PROBE_BYTES, start)


def _digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:16]
