"""Weights & Biases. Its own variables, such as `WANDB_API_KEY` and `WANDB_MODE`, say where."""

import re

import wandb

from treadle.trainer.tracking import names
from treadle.trainer.tracking.follower import Opening

_STEP = "training/global_step"  # W&B's own step cannot go back, so it would drop the steps that are redone


class Tracker:
    legal = staticmethod(names.printable)

    def __init__(self, run: Opening) -> None:
        self._run = wandb.init(
            project=re.sub(r"[/\\#?%:]", "_", run.project)[:128],
            name=run.name,
            id=run.id,
            resume="allow",
            dir=run.folder,
            config=run.config,
            allow_val_change=True,
            save_code=False,  # it would upload the changes in the user's repository, secrets and all
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric("*", step_metric=_STEP)
        self.place = self._run.url or str(run.folder / "wandb")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({**metrics, _STEP: step})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
