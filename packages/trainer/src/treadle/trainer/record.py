"""`Record`: what a run shows and writes as it goes."""

import contextlib
from collections.abc import Iterable
from typing import Any

from treadle.protocol import UserError
from treadle.trainer.config import RunConfig, as_yaml, secrets_of
from treadle.trainer.folder import RunFolder
from treadle.trainer.metrics import StepMetrics
from treadle.trainer.progress import Display
from treadle.trainer.report import Doctor, SavedRun
from treadle.trainer.stopping import Stopped
from treadle.trainer.tracking import HIDDEN, Trackers, is_installed


class Record:
    """It writes nothing before `begin`, and no secret at all."""

    def __init__(self, config: RunConfig, cleanup: contextlib.AsyncExitStack) -> None:
        _check(config)
        self._config = config
        self._secrets = secrets_of(config)
        self.folder = RunFolder(config.run.dir)
        self.display = cleanup.enter_context(Display(self._secrets.hide))
        self.metrics = StepMetrics()
        self._doctor = Doctor(self._secrets.config)
        self._told: set[str] = set()
        path, tracking = config.run.dir.absolute(), config.tracking
        labels = tracking.project, tracking.name or path.name
        self._trackers = Trackers(tracking.to, path, *labels, say=self.display.say, warn=self.display.warn)
        cleanup.push(lambda kind, *_: self._trackers.close(failed=kind not in (None, Stopped)))

    def begin(self, last_step: int | None) -> None:
        """`last_step` is that of the checkpoint from which the run resumes."""
        self.folder.begin(as_yaml(self._config), last_step)
        self._trackers.begin(last_step)
        for step, metrics in SavedRun(self.folder.path).steps():
            self._doctor.examine(step, metrics)

    def write_samples(self, split: str, step: int, samples: Iterable[dict[str, Any]]) -> None:
        self.folder.write_samples(split, step, map(self._secrets.hide_in_sample, samples))

    def end_step(self, step: int, total: int) -> None:
        metrics = {self._secrets.hide_in_metric(name): value for name, value in self.metrics.take().items()}
        self.folder.write_metrics(step, metrics)
        self.display.step(step, total, metrics)
        self._trackers.check()
        for finding in self._doctor.examine(step, metrics):
            if finding.title not in self._told:
                self._told.add(finding.title)
                self.display.warn(str(finding))


def _check(config: RunConfig) -> None:
    for kind in config.tracking.to:
        if not is_installed(kind):
            raise UserError(f"tracking.to: {kind} is not installed. It needs `pip install treadle[{kind}]`.")
    for section, options in vars(config).items():
        for name, value in vars(options).items():
            if HIDDEN in str(value):
                raise UserError(
                    f"{section}.{name}: a saved config has {HIDDEN} in place of each secret. "
                    "Give this key again on the command line."
                )
