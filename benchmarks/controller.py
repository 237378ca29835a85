"""What the controller spends on a step of GRPO on Ray, when its workers do no work.

It is `treadle ppo` itself, with real Ray actors. They return ready-made episodes, and ignore their batches.
"""

import argparse
import asyncio
import json
import runpy
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import random_models
import torch

from treadle import trainer
from treadle.engines import ModelOptions
from treadle.protocol import DataProto
from treadle.rollout import RewardOptions, Transcript
from treadle.trainer.batching import Group, as_group
from treadle.trainer.cluster import Worker, ray_session
from treadle.trainer.data import Prompt
from treadle.trainer.episodes import Episode
from treadle.trainer.folder import RunFolder

SAMPLES, PROMPT, RESPONSE = 8, 512, 1536


def idle_worker(spread: float) -> type[Worker]:
    """Responses have `RESPONSE` tokens on average, and differ from that by up to the share `spread`."""

    class Idle(Worker):
        ready: Group | None = None

        async def nothing(self, *_: Any) -> Any:
            return {}

        add_engine = update = place_optimizer = publish = open_sampler = save = nothing  # type: ignore[assignment]

        async def export(self, role: str, path: str) -> None:
            Path(path).mkdir(exist_ok=True)

        async def play(self, group: int, prompt: Prompt, *args: Any) -> Group:
            if self.ready is None:
                lengths = np.linspace(1 - spread, 1 + spread, SAMPLES) * RESPONSE
                episodes = [episode(prompt, round(n), index % 2) for index, n in enumerate(lengths)]
                self.ready = as_group(episodes, args[-1])
            batch: DataProto = self.ready.batch[:]
            batch["groups"] = torch.full((SAMPLES,), group)
            return Group(batch, [outcome._replace(group=group) for outcome in self.ready.outcomes])

    return Idle


def episode(prompt: Prompt, length: int, score: float) -> Episode:
    size = PROMPT + length
    transcript = Transcript([7] * size, [False] * PROMPT + [True] * length, [-1.0] * size, [0] * size, "stop")
    return Episode(0, prompt, [transcript], "word" * length, {"score": score}, None)


async def measure(arguments: argparse.Namespace, folder: Path) -> dict[str, float]:
    app = runpy.run_path(str(Path(__file__).parent.parent / "apps/ppo.py"))
    random_models.save("tiny", folder / "model", torch.device("cpu"))
    (text,) = random_models.texts(1, PROMPT)
    (folder / "train.jsonl").write_text((json.dumps({"prompt": text, "answer": "1"}) + "\n") * 64)
    config = app["Config"](
        model=ModelOptions(path=str(folder / "model"), overrides={"max_position_embeddings": 8192}),
        data=trainer.DataOptions(train=str(folder / "train.jsonl"), raw_text=True),
        reward=RewardOptions(function="exact_match"),
        rollout=trainer.RolloutOptions(
            backend="native", n=SAMPLES, max_tokens=2 * RESPONSE, max_staleness=arguments.staleness
        ),
        cluster=trainer.ClusterOptions(kind="ray", workers=arguments.workers),
        run=trainer.RunOptions(
            dir=folder / "run",
            steps=arguments.steps,
            prompts_per_step=arguments.rows // SAMPLES,
            save_every=0,
        ),
    )
    marks, write = [], RunFolder.write_metrics

    def mark(*args: Any) -> None:
        write(*args)
        marks.append((time.process_time(), time.perf_counter(), psutil.Process().memory_full_info().uss))

    RunFolder.write_metrics = mark  # type: ignore[method-assign, assignment]
    async with ray_session.ray_session(config.cluster, print):
        from treadle.trainer.cluster import ray_cluster

        ray_cluster.Worker = idle_worker(arguments.spread)  # type: ignore[misc]
        before = psutil.Process().memory_full_info().uss
        await app["train"](config)
    processor, wall, memory = np.array(marks).T
    return {
        "rows": arguments.rows,
        "controller_cpu_s": statistics.median(np.diff(processor)),
        "step_wall_s": statistics.median(np.diff(wall)),
        "controller_added_gib": (memory.max() - before) / 2**30,  # its heap keeps what it frees
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--staleness", type=int, default=0)
    parser.add_argument("--spread", type=float, default=0, help="of the responses' lengths, from 0 to 0.99")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(asyncio.run(measure(parser.parse_args(), Path(folder)))))


if __name__ == "__main__":
    main()
