"""MLflow. `MLFLOW_TRACKING_URI` says where."""

import json
import time

import mlflow
from mlflow.entities import Metric, Param, RunTag

from treadle.trainer.tracking import names
from treadle.trainer.tracking.follower import Opening
from treadle.trainer.tracking.secrets import Secrets

_ID = "treadle_id"  # MLflow chooses a run's id, so ours is a tag
_LONGEST_VALUE = 6000


class Tracker:
    legal = staticmethod(names.as_path)

    def __init__(self, run: Opening) -> None:
        client = self._client = mlflow.MlflowClient()
        experiment = self._experiment(run.project)
        found = client.search_runs([experiment], f"tags.{_ID} = '{run.id}'")
        tracked = found[0] if found else client.create_run(experiment, tags={_ID: run.id}, run_name=run.name)
        self._id = tracked.info.run_id
        client.update_run(self._id, status="RUNNING", name=run.name)
        keys = {
            f"{section}.{name}": (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
            for section, options in run.config.items()
            for name, value in options.items()
        }
        known, tags = tracked.data.params, tracked.data.tags
        changed = [key for key in keys if known.get(key, keys[key]) != keys[key] or f"resumed.{key}" in tags]
        client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in keys.items() if key not in known],
            tags=[RunTag(f"resumed.{key}", keys[key]) for key in changed],  # a parameter cannot change
            synchronous=True,
        )
        self.place = Secrets().hide(f"run {self._id} at {client.tracking_uri}")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        batch = [Metric(name, value, now, step) for name, value in metrics.items()]
        self._client.log_batch(self._id, metrics=batch, synchronous=True)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

    def _experiment(self, name: str) -> str:
        if not self._client.get_experiment_by_name(name):
            try:
                return self._client.create_experiment(name)
            except mlflow.MlflowException as error:  # the runs of a sweep start together
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return self._client.get_experiment_by_name(name).experiment_id
