"""A training job, and how each side is told to do it."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import workloads
from sides import Outcome, Sides

from treadle.engines import models

HASH_REWARD = f"{workloads.__file__}:hash_reward"


def dtype() -> str:
    """Both sides get the precision that this hardware is faster at."""
    return str(models.compute_dtype("auto", models.default_device())).removeprefix("torch.")


def run_app(sides: Sides, folder: Path, app: str, keys: dict[str, Any], **how: Any) -> Outcome:
    words = [f"{key}={value}" for key, value in keys.items() if value is not None]
    return sides.call("run_treadle.command", folder, app=app, words=words, **how)


@dataclass(frozen=True)
class Job:
    app: str
    model: str
    rows: list[workloads.Row]  # of all steps
    prompts: int  # in a step
    samples: int = 1
    max_tokens: int = 0  # none are sampled if 0
    keys: dict[str, Any] = field(default_factory=dict)  # treadle's, beside its defaults
    trl: dict[str, Any] = field(default_factory=dict)  # the same for TRL
    last_step: int | None = None  # by default the rows are all used

    @property
    def steps(self) -> int:
        return self.last_step or len(self.rows) // self.prompts

    def all_keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"model.path": self.model, "data.train": "rows.jsonl", "data.shuffle": "false"}
        keys |= {"run.dir": "run", "run.prompts_per_step": self.prompts, "run.save_every": 0}
        if self.max_tokens:
            keys |= {"rollout.backend": "native", "rollout.n": self.samples}
            keys |= {"rollout.max_tokens": self.max_tokens}
        if self.app == "ppo":
            keys["reward.function"] = HASH_REWARD
        return keys | {"actor.lr": workloads.LEARNING_RATE} | self.keys

    def with_treadle(self, sides: Sides, scratch: Path, *, fresh: bool = False) -> Outcome:
        """It is ended after its last step, so that like TRL it writes no checkpoint and no model."""
        keys = {"run.steps": self.steps + 1} | self.all_keys()
        return run_app(sides, self.folder_in(scratch), self.app, keys, fresh=fresh, last_step=self.steps)

    def with_trl(self, sides: Sides, scratch: Path, batch: str, *, fresh: bool = False) -> Outcome:
        options = {"max_completion_length": self.max_tokens} if self.max_tokens else {}
        if self.app == "ppo":
            options |= {"num_generations": self.samples, "beta": 0}
        given: dict[str, Any] = {"app": self.app, "model": self.model, "dtype": dtype()}
        given |= {"rows": self.prompts * self.samples, "batch": batch, "steps": self.steps}
        given["options"] = options | self.trl
        return sides.call("run_trl.train", self.folder_in(scratch), fresh=fresh, **given)

    def folder_in(self, scratch: Path) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=f"{self.app}_", dir=scratch))
        workloads.write(folder / "rows.jsonl", self.rows)
        return folder

    def tokens_per_s(self, outcome: Outcome) -> float:
        """Response tokens generated and trained each second, after the step that warms up."""
        timed = outcome.steps[1:]
        tokens = self.prompts * self.samples * sum(step["response_length/mean"] for step in timed)
        return tokens / sum(step["timing_s/step"] for step in timed)
