"""Times training at several values of `rollout.max_staleness`, with a reward that waits with a long tail."""

import argparse
import asyncio
import json
import random
import runpy
import tempfile
from pathlib import Path

STEPS, PROMPTS, SAMPLES = 16, 4, 4


async def slow_reward(solution_str: str) -> float:
    """Waits for a log-normal time: 0.1 s at the median, and over 1.6 s for one response in a hundred."""
    generator = random.Random(solution_str)
    await asyncio.sleep(0.1 * generator.lognormvariate(0, 1.2))
    return generator.random()


def main() -> None:
    import random_models  # not at the top, since each reward worker loads this file
    import torch

    from treadle import trainer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 1, 4])
    app = runpy.run_path(str(Path(__file__).parent.parent / "apps/ppo.py"))
    for staleness in parser.parse_args().staleness:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            random_models.save("tiny", folder / "model", torch.device("cpu"))
            texts = random_models.texts(STEPS * PROMPTS, 16)
            (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
            settings = {
                "model.path": folder / "model",
                "data.train": folder / "data.jsonl",
                "reward.function": f"{__file__}:slow_reward",
                "reward.workers": PROMPTS * SAMPLES,
                "rollout.backend": "native",
                "rollout.n": SAMPLES,
                "rollout.max_tokens": 16,
                "rollout.max_staleness": staleness,
                "run.dir": folder / "run",
                "run.prompts_per_step": PROMPTS,
            }
            asyncio.run(
                app["train"](
                    trainer.load_config(app["Config"], None, [f"{k}={v}" for k, v in settings.items()])
                )
            )
            steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
        seconds = sum(step["timing_s/step"] for step in steps)
        print(
            json.dumps(
                {"staleness": staleness, "responses_per_s": round(STEPS * PROMPTS * SAMPLES / seconds, 1)}
            )
        )


if __name__ == "__main__":
    main()
