"""Does a `Job` with treadle's PPO app, at its default settings."""

import asyncio
import json
import runpy
from pathlib import Path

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
        run=trainer.RunOptions(dir=Path("run"), prompts_per_step=job.prompts_per_step),
    )
    asyncio.run(app["train"](config))
    steps = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    rows = job.prompts_per_step * job.samples
    report([rows * step["response_length/mean"] for step in steps], [step["timing_s/step"] for step in steps])


if __name__ == "__main__":
    main()
