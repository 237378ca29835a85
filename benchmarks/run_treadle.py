"""Does a `Job` with treadle's PPO app, at its default settings."""

import asyncio
import json
import runpy
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import workloads
from jobs import Job, report

from treadle import trainer
from treadle.engines import ModelOptions
from treadle.rollout import RewardOptions


def main() -> None:
    job, app = Job.receive(), runpy.run_path(str(Path(__file__).parent.parent / "apps/ppo.py"))
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in job.prompts))
    config = app["Config"](
        model=ModelOptions(path=job.model),
        data=trainer.DataOptions(train="prompts.jsonl", shuffle=False),
        reward=RewardOptions(function=f"{workloads.__file__}:hash_reward"),
        rollout=trainer.RolloutOptions(backend="native", n=job.samples, max_tokens=job.max_tokens),
        actor=trainer.ActorOptions(lr=workloads.LEARNING_RATE),
        run=trainer.RunOptions(
            dir=Path("run"), prompts_per_step=job.prompts_per_step, steps=job.steps + 1, save_every=0
        ),
    )
    steps = asyncio.run(first_steps(app["train"](config), job.steps))
    rows = job.prompts_per_step * job.samples
    report([rows * step["response_length/mean"] for step in steps], [step["timing_s/step"] for step in steps])


async def first_steps(training: Coroutine[Any, Any, None], count: int) -> list[dict[str, float]]:
    """Stops the run before its last step, so that like TRL's it writes no checkpoint and no model."""
    task, metrics = asyncio.create_task(training), Path("run/metrics.jsonl")
    while not metrics.exists() or len(lines := metrics.read_text().splitlines()) < count:
        if (await asyncio.wait([task], timeout=0.5))[0]:
            task.result()
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    return [json.loads(line) for line in lines[:count]]


if __name__ == "__main__":
    main()
