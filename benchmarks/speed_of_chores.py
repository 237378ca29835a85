"""The features around the steps, in seconds. Unless a row says so, the time of importing is left out."""

import functools
import os
import pickle
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jobs
import limits
import pyarrow.json
import pyarrow.parquet
import torch
import workloads
from bench import Bench, Figure, Result
from jobs import Job
from sides import Outcome
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence

from treadle.engines import models
from treadle.protocol import DataProto
from treadle.rollout import rewards

BRIEF = (1, 2, 2)  # a step that takes next to no time
PROMPT_TOKENS = 256


def start_up(bench: Bench, model: str, rows: int) -> Iterator[Result]:
    """From the start of the process. The first step's end shows what either side put off until then."""
    job = replace(bench.job(model, BRIEF, rows), last_step=1)
    ours, peer = bench.treadle(job, fresh=True), functools.cache(lambda: bench.trl(job, "2", fresh=True))

    def compare(until: str, seconds: Callable[[Outcome], float]) -> Iterator[Result]:
        name = f"{model}, {len(job.rows):,} rows, to the {until}"
        result = Result(name, "s", Figure(seconds(ours), ours.peak_gib))
        return bench.beside(result, "TRL", lambda: Figure(seconds(peer()), peer().peak_gib))

    yield from compare("start of step 1", lambda outcome: outcome.seconds_to_start)
    yield from compare("end of a step of 4 tokens", lambda outcome: outcome.steps[0]["time"] - outcome.began)


def weight_sync(bench: Bench, model: str) -> Iterator[Result]:
    job = bench.job(model, BRIEF, 3)
    outcome = bench.treadle(job)
    ours = Figure(1000 * statistics.median(step["timing_s/update_weights"] for step in outcome.steps))
    source = torch.ones(sum(limits.parameters(job.model)), device=models.default_device())
    target = source.to(getattr(torch, jobs.dtype()), copy=True)
    copying = limits.seconds(lambda: target.copy_(source), source.device)
    yield Result(model, "ms", ours, "copying the weights", Figure(1000 * copying))


def checkpoint(bench: Bench, model: str) -> Iterator[Result]:
    """The save is a run's last, which is not in the background. A resume is timed up to its first step."""
    job, first = _saved(bench, model)
    place = first.folder / "run/checkpoints/step_000001"
    files = [file for file in place.rglob("*") if file.is_file()]
    name = f"{model}, {sum(file.stat().st_size for file in files) / 1e6:,.0f} MB"
    saving = place.stat().st_ctime - first.steps[0]["time"]  # it gets its name once it is whole
    began = time.perf_counter()
    contents = [file.read_bytes() for file in files]
    reading = time.perf_counter() - began
    with (probe := first.folder / "bytes").open("wb") as stream:
        began = time.perf_counter()
        stream.writelines(contents)
        stream.flush()
        os.fsync(stream.fileno())
        writing = time.perf_counter() - began
    probe.unlink()
    yield Result(f"{name}, save", "s", Figure(saving, first.peak_gib), "write and fsync", Figure(writing))
    second = jobs.run_app(bench.sides, first.folder, "sft", job.all_keys() | {"run.steps": 99}, last_step=2)
    ours, limit = Figure(second.seconds_to_start, second.peak_gib), Figure(first.seconds_to_start + reading)
    yield Result(f"{name}, resume", "s", ours, "a new start, and reading", limit)


def export(bench: Bench, model: str) -> Iterator[Result]:
    run = _saved(bench, model)[1].folder / "run"
    keys = {"export.checkpoint": run / "checkpoints/step_000001", "export.to": "model"}
    ours = Result(model, "s", _whole(jobs.run_app(bench.sides, bench.folder(), "export", keys)))

    def resave() -> Figure:
        """An export outlasts a crash of the machine, so this is synced too."""
        outcome = bench.sides.call("run_plain.resave", bench.folder(), path=run / "model")
        began = time.perf_counter()
        for file in (outcome.folder / "model").iterdir():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        return Figure(outcome.seconds + time.perf_counter() - began, outcome.peak_gib)

    yield from bench.beside(ours, "transformers: load, save and fsync", resave)


def data(bench: Bench, count: int, form: str) -> Iterator[Result]:
    """Up to the first step of a tiny model. treadle checks each row, and drops the long ones."""
    file = _table(bench, count, form)
    ours = Result(f"{bench.scaled(count):,} rows, {form}", "s", _loaded(bench, file))
    yield from _beside_datasets(bench, ours, file)
    if not bench.alone:
        yield from bench.beside(
            ours,
            "datasets: load only",
            lambda: _whole(bench.sides.call("run_plain.load", bench.folder(), file=file)),
        )


def check(bench: Bench, count: int) -> Iterator[Result]:
    """treadle also scores the answers of up to 10,000 rows."""
    file = _table(bench, count, "jsonl")
    outcome = jobs.run_app(bench.sides, bench.folder(), "check", _reading(bench, file).all_keys())
    yield from _beside_datasets(bench, Result(f"{bench.scaled(count):,} rows", "s", _whole(outcome)), file)


def evaluate(bench: Bench, count: int) -> Iterator[Result]:
    """Scores a file of responses. With a model, `eval` is `generate` and then this."""
    responses = [row["answer"] for row in bench.gsm8k[:4]]
    rows = [row | {"responses": responses} for row in workloads.numbered(bench.gsm8k, bench.scaled(count))]
    file = workloads.write(bench.folder() / "responses.jsonl", rows)
    outcome = jobs.run_app(bench.sides, file.parent, "eval", {"data.val": file, "reward.function": "gsm8k"})

    def score() -> None:
        for row in workloads.read(file):
            for response in row["responses"]:
                rewards.gsm8k(response, row["reward_model"]["ground_truth"])

    name = f"{len(rows):,} x {len(responses)} responses"
    yield Result(name, "s", _whole(outcome), "calling the reward in a loop", Figure(_least(score)))


def report(bench: Bench, steps: int) -> Iterator[Result]:
    """The run is one real step, repeated."""
    real = bench.once("reported", lambda: bench.treadle(bench.job("tiny", (4, 8, 64), 1))).folder / "run"
    run, numbers = bench.folder(), range(1, 1 + bench.scaled(steps))
    line = workloads.read(real / "metrics.jsonl")[0]
    metrics = workloads.write(run / "metrics.jsonl", (line | {"step": step} for step in numbers))
    (run / "config.yaml").hardlink_to(real / "config.yaml")
    (run / "samples").mkdir()
    for step in numbers:
        (run / f"samples/train_{step:06}.jsonl").hardlink_to(real / "samples/train_000001.jsonl")
    outcome = bench.sides.call("run_treadle.command", run, app="report", words=["."])
    limit = Figure(_least(lambda: workloads.read(metrics)))
    yield Result(f"{len(numbers):,} steps", "s", Figure(outcome.seconds), "parsing the metrics", limit)


def data_proto(bench: Bench, count: int, longest: int) -> Iterator[Result]:
    """Builds a batch, shuffles it into eight, pads a field of each, joins them, and pickles the whole."""
    generator, count = torch.Generator().manual_seed(0), bench.scaled(count, 8)
    lengths = (longest / 5 * torch.randn(count, generator=generator).exp()).clamp(1, longest).long().tolist()
    kinds = {"tokens": torch.long, "logp": torch.float32, "loss_mask": torch.bool}
    fields = {name: [torch.ones(n, dtype=kind) for n in lengths] for name, kind in kinds.items()}
    scores, parts = torch.rand(count), torch.randperm(count, generator=generator).chunk(8)

    def ours() -> None:
        batch = DataProto.from_lists(fields, {"scores": scores})
        pieces = [batch[rows] for rows in parts]
        for piece in pieces:
            piece.padded("logp")
        pickle.loads(pickle.dumps(DataProto.concat(pieces)))

    def padded() -> None:
        columns = {name: pad_sequence(rows, batch_first=True) for name, rows in fields.items()}
        batch = TensorDict(columns | {"scores": scores}, batch_size=[count])
        pickle.loads(pickle.dumps(torch.cat([batch[rows] for rows in parts])))

    result = Result(f"{count:,} rows of up to {longest:,} tokens", "ms", Figure(1000 * _least(ours)))
    yield from bench.beside(result, "a padded TensorDict", lambda: Figure(1000 * _least(padded)))


def more_rows(bench: Bench, count: int) -> Iterator[Result]:
    few, many = (_loaded(bench, _table(bench, rows, "jsonl")) for rows in (count, 10 * count))
    name = f"{bench.scaled(10 * count):,} rows, to the first step"
    yield Result(name, "s", many, "10 x a tenth of the rows", few._replace(value=10 * few.value))


def more_steps(bench: Bench, steps: int) -> Iterator[Result]:
    """The run validates and saves 50 times, and those are in its time."""
    steps = bench.scaled(steps, 20)
    tenth, every = steps // 10, max(steps // 50, 2)
    held_out = workloads.write(bench.folder() / "val.jsonl", workloads.prompts(bench.gsm8k[::-1], 4))
    keys = {"data.val": held_out, "run.eval_every": every, "run.save_every": every}
    lines = bench.treadle(bench.job("tiny", (1, 4, 4), steps, keys=keys)).steps
    spans = lines[tenth - 1 : 2 * tenth], lines[-tenth - 1 :]
    early, late = (Figure(1000 * (span[-1]["time"] - span[0]["time"]) / tenth) for span in spans)
    yield Result(f"tiny, the last tenth of {steps} steps", "ms a step", late, "the second tenth", early)
    early, late = (Figure(1024 * max(line["gib"] for line in span)) for span in spans)
    yield Result(f"tiny, the last tenth of {steps} steps", "MiB", late, "the second tenth", early)


def _whole(outcome: Outcome) -> Figure:
    return Figure(outcome.seconds, outcome.peak_gib)


def _least(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=5))


def _saved(bench: Bench, model: str) -> tuple[Job, Outcome]:
    """A finished run of one step."""
    job = Job("sft", bench.model(model), workloads.examples(bench.gsm8k, 1, 0, pairs=False), 1)
    folder = job.folder_in(bench.scratch)
    return job, bench.once((model, "saved"), lambda: jobs.run_app(bench.sides, folder, "sft", job.all_keys()))


def _table(bench: Bench, count: int, form: str) -> Path:
    if not (file := bench.scratch / f"{bench.scaled(count)}.{form}").exists():
        if form == "parquet":  # one row group, as pandas and pyarrow write up to a million rows
            pyarrow.parquet.write_table(pyarrow.json.read_json(_table(bench, count, "jsonl")), file)
        else:
            workloads.write(file, workloads.numbered(bench.gsm8k, bench.scaled(count)))
    return file


def _reading(bench: Bench, file: Path) -> Job:
    keys: dict[str, Any] = {"data.train": file, "data.shuffle": "true", "reward.function": "gsm8k"}
    keys |= {"data.max_prompt_tokens": PROMPT_TOKENS, "data.overlong": "drop"}
    return bench.job("tiny", BRIEF, 1, keys=keys)


def _loaded(bench: Bench, file: Path) -> Figure:
    outcome = bench.once((file, "treadle"), lambda: bench.treadle(_reading(bench, file)))
    return Figure(outcome.seconds_to_start, outcome.peak_gib)


def _beside_datasets(bench: Bench, ours: Result, file: Path) -> Iterator[Result]:
    def load() -> Figure:
        given: dict[str, Any] = {"file": file, "model": bench.model("tiny"), "max_tokens": PROMPT_TOKENS}
        return _whole(bench.sides.call("run_plain.load", bench.folder(), **given))

    return bench.beside(ours, "datasets: load, drop long rows", lambda: bench.once((file, "datasets"), load))
