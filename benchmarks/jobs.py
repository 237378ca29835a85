"""Timed runs, which each side does in a process of its own."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

# glibc keeps freed memory. It spares TRL its page faults; treadle sets the same by itself.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}


@dataclass(frozen=True)
class Job:
    model: str
    dtype: str
    prompts: list[Any]  # text or chat messages, for all steps; the first step warms up
    prompts_per_step: int
    samples: int
    max_tokens: int
    trl_micro_batch: int  # rows

    @property
    def steps(self) -> int:
        return len(self.prompts) // self.prompts_per_step

    def run(self, trainer: str) -> dict[str, float]:
        """Response tokens generated and trained each second, and the peak memory."""
        return run_script(f"run_{trainer}.py", asdict(self))

    @classmethod
    def receive(cls) -> "Job":
        return cls(**json.loads(Path("job.json").read_text()))


def run_script(name: str, job: dict[str, Any]) -> dict[str, float]:
    """Runs a script of this folder in a new one, where it finds `job.json`. It answers with `report`."""
    script = Path(__file__).absolute().with_name(name)
    environment = os.environ | _KEEP_MEMORY | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(job))
        subprocess.run([sys.executable, script], cwd=folder, env=environment, stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "result.json").read_text())


def report(tokens: list[float], seconds: list[float]) -> None:
    """Answers with each step's figures. Memory is the GPU's if one was used, else the process's."""
    on_gpu = torch.cuda.is_initialized()
    peak = (
        torch.cuda.max_memory_allocated()
        if on_gpu
        else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    result = {
        "tokens_per_s": round(sum(tokens[1:]) / sum(seconds[1:]), 2),
        "peak_gib": round(peak / 2**30, 2),
    }
    Path("result.json").write_text(json.dumps(result))
