"""TensorBoard's event files, in `run.dir/tensorboard`."""

import textwrap
import time
from typing import Any

import yaml
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from treadle.trainer.tracking import names
from treadle.trainer.tracking.follower import Opening


class Tracker:
    legal = staticmethod(names.printable)

    def __init__(self, run: Opening) -> None:
        self.place = str(run.folder / "tensorboard")
        self._writer = EventFileWriter(self.place)
        # At this event TensorBoard forgets what earlier files say of the steps that are redone.
        self._write(run.next_step, session_log=SessionLog(status=SessionLog.START))
        as_code = textwrap.indent(yaml.safe_dump(run.config, sort_keys=False), "    ")
        self._write(run.next_step, summary=text_pb("config", as_code))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._write(step, summary=Summary(value=values))

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()
