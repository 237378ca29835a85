"""A run's metrics as curves of bounded size."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

MOST_POINTS = 300
MOST_CURVES = 300

_USUAL = ("val-core/", "actor/", "critic/", "timing_s/", "training/", "response_length/", "reward_model/")


class Curves:
    def __init__(self) -> None:
        self._series: dict[str, tuple[array[float], array[float]]] = defaultdict(
            lambda: (array("d"), array("d"))
        )
        self.last_step: int | None = None

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self.last_step = step
        for name, value in metrics.items():
            steps, values = self._series[name]
            steps.append(step)
            values.append(value)

    def seconds(self) -> dict[str, float]:
        """The total of each `timing_s/` figure."""
        return {
            name.removeprefix("timing_s/"): round(sum(filter(math.isfinite, values)), 3)
            for name, (_, values) in self._series.items()
            if name.startswith("timing_s/")
        }

    def as_data(self, left_out: list[str]) -> dict[str, dict[str, Any]]:
        """Adds to `left_out` what it does not give."""
        names = sorted(self._series, key=lambda name: (not name.startswith(_USUAL), name))
        if len(names) > MOST_CURVES:
            left_out.append(f"{len(names) - MOST_CURVES:,} of {len(names):,} metrics are not drawn.")
        # Buckets are the same steps for all curves, so that the phases of a step still add up.
        width = math.ceil((self.last_step or 1) / MOST_POINTS)
        if width > 1:
            left_out.append(f"A point of a curve is the mean of {width} steps, and the band is their range.")
        return {name: _bucketed(*self._series[name], width) for name in names[:MOST_CURVES]}


def _bucketed(steps: "array[float]", values: "array[float]", width: int) -> dict[str, Any]:
    buckets: dict[int, list[float]] = defaultdict(list)
    ends: dict[int, int] = {}
    for step, value in zip(steps, values, strict=True):
        bucket = math.ceil(step / width)
        ends[bucket] = int(step)
        if math.isfinite(value):
            buckets[bucket].append(value)
    parts = [buckets[bucket] for bucket in ends]
    curve: dict[str, Any] = {
        "x": list(ends.values()),
        "y": [_short(sum(value / len(part) for value in part)) if part else None for part in parts],
        "n": len(values),
        "last": _short(values[-1]) if math.isfinite(values[-1]) else None,
    }
    if any(len(set(part)) > 1 for part in parts):
        for edge, pick in (("low", min), ("high", max)):
            curve[edge] = [_short(pick(part)) if part else None for part in parts]
    return curve


def _short(value: float) -> float:
    return float(f"{value:.5g}") if abs(value) < 1e300 else math.copysign(1e300, value)
