"""Chooses the transcripts that a page has room for."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from treadle.trainer.report.reading import SavedRun

LONGEST_TEXT = 20_000  # characters
_MOST_STEPS = {"train": 24, "val": 6}
_WORDS = {"train": "training steps", "val": "validations"}


def choose(run: SavedRun, wanted: Collection[int], room: int, left_out: list[str]) -> list[dict[str, Any]]:
    """Whole groups of the `wanted` steps, or of evenly spaced ones, in about `room` bytes.

    Adds to `left_out` what it does not give.
    """
    chosen = []
    for split, most in _MOST_STEPS.items():
        files = run.sampled_steps(split)
        steps = [step for step in files if step in wanted] if wanted else _spaced(list(files), most)
        chosen += [(split, step, files[step]) for step in steps]
        if len(steps) < len(files):
            left_out.append(
                f"Transcripts are of {len(steps)} of {len(files):,} {_WORDS[split]}; --steps chooses others."
            )
    shown, dropped, clipper = list[dict[str, Any]](), 0, _Clipper()
    for number, (split, step, file) in enumerate(reversed(chosen)):  # the latest matter most
        groups: dict[str, list[dict[str, Any]]] = {}
        for sample in run.samples(file):
            groups.setdefault(str(sample.get("group")), []).append(sample)
        share, kept = room // (len(chosen) - number), list[dict[str, Any]]()
        for samples in groups.values():
            group = _as_group(samples, clipper)
            while (size := _size(group)) > share and not kept and len(group["samples"]) > 1:
                del group["samples"][len(group["samples"]) // 2 :]
            if size > (share if kept else room):
                break
            kept.append(group)
            share, room = share - size, room - size
        total = sum(map(len, groups.values()))
        dropped += total - sum(len(group["samples"]) for group in kept)
        if kept:
            shown.insert(0, {"split": split, "step": step, "groups": kept, "total": total})
    if dropped:
        left_out.append(f"{dropped:,} responses of the steps shown did not fit; fewer --steps leave room.")
    if clipper.used:
        left_out.append(f"A text of more than {LONGEST_TEXT:,} characters loses its middle.")
    return shown


def _spaced(steps: Sequence[int], most: int) -> list[int]:
    if len(steps) <= most:
        return list(steps)
    return [steps[round(index * (len(steps) - 1) / (most - 1))] for index in range(most)]


def _as_group(samples: list[dict[str, Any]], clip: "_Clipper") -> dict[str, Any]:
    """What the responses share is given once."""
    shared = ("group", "row", "data_source", "prompt", "ground_truth")
    group: dict[str, Any] = {name: samples[0].get(name) for name in shared} | {"samples": []}
    for sample in samples:
        own = {name: value for name, value in sample.items() if name not in shared}
        if isinstance(start := own.pop("prompt_messages", None), int) and isinstance(
            own.get("messages"), list
        ):
            own["messages"] = own["messages"][start:]
        if own.get("rows") or own.get("messages"):
            own.pop("response", None)
        group["samples"].append(own)
    return clip(group)


def _size(value: Any) -> int:
    text = json.dumps(value, ensure_ascii=False)
    return len(text.encode(errors="replace")) + 5 * text.count("<")  # as the page escapes it


class _Clipper:
    used = False

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        if isinstance(value, str) and len(value) > LONGEST_TEXT:
            self.used, half = True, LONGEST_TEXT // 2
            return f"{value[:half]}\n[{len(value) - LONGEST_TEXT:,} characters left out]\n{value[-half:]}"
        return value
