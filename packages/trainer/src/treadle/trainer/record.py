"""`Record`: what a run shows and writes as it goes."""

import contextlib

from treadle.trainer.config import RunConfig, as_yaml
from treadle.trainer.folder import RunFolder
from treadle.trainer.metrics import StepMetrics
from treadle.trainer.progress import Display


class Record:
    """It writes nothing before `begin`."""

    def __init__(self, config: RunConfig, cleanup: contextlib.AsyncExitStack) -> None:
        self._config = config
        self.folder = RunFolder(config.run.dir)
        self.display = cleanup.enter_context(Display())
        self.metrics = StepMetrics()

    def begin(self, last_step: int | None) -> None:
        """`last_step` is that of the checkpoint from which the run resumes."""
        self.folder.begin(as_yaml(self._config), last_step)

    def end_step(self, step: int, total: int) -> None:
        metrics = self.metrics.take()
        self.folder.write_metrics(step, metrics)
        self.display.step(step, total, metrics)
