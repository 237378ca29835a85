"""Each tracker's real library writes to local files, which are read back."""

import json
import math
import random
import struct

import pytest

from treadle.trainer.folder import RunFolder
from treadle.trainer.tracking import Trackers, names, trackers

KINDS = ["tensorboard", "wandb", "mlflow"]
ODD = {"val-core/a//b/reward/mean@1": 1.0, "val-core/a/b/reward/mean_at_1": 2.0, "reward/f(x) ü/mean": 3.0}


def session(path, kinds, last_step, steps, config="actor: {lr: 0.1}", failed=False):
    """Writes `steps` as a run does that resumes after `last_step`, and gives its warnings."""
    folder, warnings = RunFolder(path), []
    tracked = Trackers(kinds, path, "a/project", "a name", say=print, warn=warnings.append)
    with folder.locked():
        folder.begin(config, last_step)
        tracked.begin(last_step)
        for step, metrics in steps.items():
            folder.write_metrics(step, metrics)
            tracked.check()
        tracked.close(failed=failed)
    return warnings


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A run that failed after step 3, and went on from its checkpoint of step 1."""
    path = tmp_path_factory.mktemp("tracked")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trackers, "_LAST_WAIT", 600)
        for name, value in {
            "HOME": str(path),
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_TRACKING_URI": f"sqlite:///{path}/mlflow.db",
        }.items():
            patch.setenv(name, value)
        patch.chdir(path)
        first = {0: ODD, 1: {"loss": 1.0, "norm": math.inf}, 2: {"loss": 2.0}, 3: {"loss": 3.0}}
        assert not session(path / "run", KINDS, None, first, failed=True)
        again = {2: {"loss": 20.0}, 3: {"loss": 30.0}, 4: {"loss": 40.0}}
        assert not session(path / "run", KINDS, 1, again, "actor: {lr: 0.2}")
        yield path / "run"


def in_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_tensorboard_forgets_the_steps_that_were_redone(resumed):
    curves = in_tensorboard(resumed)
    assert curves["loss"] == [(1, 1), (2, 20), (3, 30), (4, 40)]
    assert {name: curves[name] for name in ODD} == {name: [(0, value)] for name, value in ODD.items()}
    assert math.isnan(curves["norm"][0][1])


def wandb_records(file):
    """A LevelDB log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = file.read_bytes(), 7, b""
    while at < len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        record += content[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(record)
            record = b""


def test_wandb_gets_one_run_and_the_redone_steps_again(resumed):
    files = sorted(resumed.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime)
    records = [record for file in files for record in wandb_records(file)]

    def of(kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    def as_dict(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    first, second = of("run")
    assert first.run_id == second.run_id
    assert (second.project, second.display_name) == ("a_project", "a name")
    assert as_dict(second.config.update)["actor"] == {"lr": 0.2}
    assert [end.exit_code for end in of("exit")] == [1, 0]
    assert {(axis.glob_name, axis.step_metric) for axis in of("metric")} >= {("*", "training/global_step")}
    rows = [as_dict(history.item) for history in of("history")]
    assert rows[0].items() >= ODD.items()
    losses = [(row["training/global_step"], row["loss"]) for row in rows[1:]]
    assert losses == [(1, 1), (2, 2), (3, 3), (2, 20), (3, 30), (4, 40)]


def test_mlflow_gets_one_run_under_legal_names(resumed):
    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("a/project").experiment_id])
    assert (run.info.run_name, run.info.status) == ("a name", "FINISHED")
    assert (run.data.params["actor.lr"], run.data.tags["resumed.actor.lr"]) == ("0.1", "0.2")
    assert math.isnan(run.data.metrics.pop("norm"))
    assert run.data.metrics == {
        "val-core/a/b/reward/mean_at_1_2": 1,
        "val-core/a/b/reward/mean_at_1": 2,
        "reward/f_x_ ü/mean": 3,
        "loss": 40,
    }
    history = sorted(client.get_metric_history(run.info.run_id, "loss"), key=lambda m: (m.timestamp, m.step))
    assert [(m.step, m.value) for m in history] == [(1, 1), (2, 2), (3, 3), (2, 20), (3, 30), (4, 40)]


def test_mlflow_takes_any_name_and_no_two_collide(resumed):
    from mlflow.utils.validation import _validate_metric

    draw, legal = random.Random(0), names.Names(names.as_path)
    parts = [*"aA/.@_ :(\n\ud800é", "_at_", "..", "_2", "x" * 200]
    given = {"".join(draw.choices(parts, k=draw.randrange(5))): 1.0 for _ in range(2000)}
    made = [made for name in given for made in legal({name: 1.0})]
    assert len({name.lower() for name in made}) == len(given)
    for name in made:
        _validate_metric(name, 1.0, 0, 0)


def test_a_tracker_that_fails_is_named_once_and_later_gets_what_it_missed(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "_LAST_WAIT", 600)
    monkeypatch.setattr(trackers, "_RETRY_AFTER", 0)
    (tmp_path / "tensorboard").write_text("in the way")
    folder, warnings = RunFolder(tmp_path), []
    tracked = Trackers(["tensorboard"], tmp_path, "project", "name", say=print, warn=warnings.append)
    folder.begin("{}", None)
    tracked.begin(None)
    folder.write_metrics(1, {"loss": 1.0})
    tracked._each[0]._process.wait()
    tracked.check()
    (tmp_path / "tensorboard").unlink()
    folder.write_metrics(2, {"loss": 2.0})
    tracked.check()
    tracked.close(failed=False)
    (warning,) = warnings
    assert "tensorboard failed, and training goes on: FileExistsError" in warning
    assert in_tensorboard(tmp_path) == {"loss": [(1, 1), (2, 2)]}


def test_a_tracker_that_hangs_holds_up_no_step(tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text("import time\ntime.sleep(10_000)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(trackers, "_LAST_WAIT", 0)
    more_than_a_pipe_holds = {step: {f"m{i}": 1.0 for i in range(100)} for step in range(200)}
    (warning,) = session(tmp_path / "run", ["wandb"], None, more_than_a_pipe_holds)
    assert "wandb did not finish" in warning
