"""The features that train or sample, in tokens each second."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jobs
import workloads
from bench import Bench, Figure, Result
from jobs import Job
from sides import Outcome

Shape = tuple[int, int, int]  # prompts, samples, and the most new tokens


def grpo(
    bench: Bench,
    model: str,
    shape: Shape,
    *,
    batch: str | None = None,
    limit: bool = False,
    examples: int = 0,
    **more: Any,
) -> Iterator[Result]:
    """Beside TRL if it has a `batch`, and beside the machine's `limit`."""
    job = _timed_job(bench, model, shape, examples, **more)
    if model == "vision":
        job = replace(job, rows=workloads.with_pictures(job.rows, bench.folder()))
    fresh = model == "SmolLM2" and not bench.toy
    outcome = bench.treadle(job, fresh=fresh)
    ours = Result(_named(model, job), "tokens/s", _rate(job, outcome))
    if limit:
        yield _beside_limit(bench, ours, job, outcome)
    if batch and not (limit and bench.alone):
        yield from bench.beside(ours, "TRL", lambda at: _rate(job, bench.trl(job, at, fresh=fresh)), batch)


def multi_turn(bench: Bench, shape: Shape, turns: int) -> Iterator[Result]:
    """The tokens of `shape` are those of a turn. TRL's turns need tool calls, which no random model makes."""
    job = _timed_job(bench, "dense", shape)
    keys: dict[str, Any] = {"agent.environment": f"{workloads.__file__}:Doubter", "reward.function": None}
    keys |= {"agent.max_turns": turns, "agent.turn_tokens": job.max_tokens}
    job = replace(job, max_tokens=turns * job.max_tokens, keys=keys)
    outcome = bench.treadle(job)
    ours = Result(
        f"{_named('dense', job)} in {turns} turns, observations count", "tokens/s", _rate(job, outcome)
    )
    yield _beside_limit(bench, ours, job, outcome)


def distill(bench: Bench, shape: Shape, batch: str) -> Iterator[Result]:
    """Both take the reverse KL: treadle over the teacher's 32 likeliest tokens, and TRL over all."""
    teacher = bench.model("deep")
    keys = {"teacher.path": teacher, "distill.top_k": 32, "distill.divergence": "reverse"}
    yield from grpo(bench, "dense", shape, batch=batch, app="distill", keys=keys, trl={"teacher": teacher})


def ray(bench: Bench, shape: Shape) -> Iterator[Result]:
    job = _timed_job(bench, "dense", shape)
    outcome = bench.treadle(replace(job, keys={"cluster.kind": "ray"}))
    ours = Result(_named("dense", job), "tokens/s", _rate(job, outcome))
    yield from bench.beside(ours, "local", lambda: _rate(job, bench.treadle(job)))


def asynchronous(bench: Bench, model: str, shape: Shape, steps: int, stale: list[int]) -> Iterator[Result]:
    """The reward waits, with a long tail. All steps count, or the timed ones would have a head start."""
    job = bench.job(model, shape, bench.scaled(steps))
    keys = {"reward.function": f"{workloads.__file__}:slow_reward", "run.steps": job.steps}

    def rate(staleness: int) -> Figure:
        outcome = bench.treadle(replace(job, keys=keys | {"rollout.max_staleness": staleness}))
        return Figure(len(job.rows) * job.samples / _seconds(outcome.steps), outcome.peak_gib)

    for staleness in stale:
        ours = Result(f"{_named(model, job)}, staleness {staleness}", "responses/s", rate(staleness))
        yield from bench.beside(ours, "staleness 0", lambda: bench.once((model, shape), lambda: rate(0)))


def offline(bench: Bench, app: str, model: str, size: int, earlier: int, batch: str) -> Iterator[Result]:
    """`size` examples in a step, of up to `earlier` more turns. All their tokens count."""
    size, earlier = bench.scaled(size), bench.scaled(earlier)
    rows = workloads.examples(bench.gsm8k, size * (1 + bench.steps), earlier, pairs=app != "sft")
    job = Job(app, bench.model(model), rows, size)
    chats = [
        row.get("prompt", []) + row[name]
        for row in rows[size:]
        for name in row.keys() & {"messages", "chosen", "rejected"}
    ]
    tokens = sum(map(len, bench.tokenizer(job.model).apply_chat_template(chats, return_dict=False)))
    fresh = model == "SmolLM2" and not bench.toy

    def rate(outcome: Outcome) -> Figure:
        return Figure(tokens / _seconds(outcome.steps[1:]), outcome.peak_gib)

    name = f"{model}, {size} examples, rows of {tokens // len(chats)} tokens"
    ours = Result(name, "tokens/s", rate(bench.treadle(job, fresh=fresh)))
    yield from bench.beside(ours, "TRL", lambda at: rate(bench.trl(job, at, fresh=fresh)), batch)


def generate(bench: Bench, shape: Shape, examples: int, batch: str) -> Iterator[Result]:
    """Each side's time is all of its work but the imports, so it includes loading the model."""
    job = bench.job("SmolLM2", shape, 1)
    job = replace(job, rows=workloads.prompts(bench.gsm8k, job.prompts, examples, mixed=True))
    keys = {key: value for key, value in job.all_keys().items() if key.startswith(("model", "rollout"))}
    keys |= {"data.val": "rows.jsonl", "generate.to": "out.jsonl"}
    outcome = jobs.run_app(bench.sides, job.folder_in(bench.scratch), "generate", keys)
    tokens = sum(sum(row["response_lengths"]) for row in workloads.read(outcome.folder / "out.jsonl"))

    def plain(batch: str) -> Figure:
        given: dict[str, Any] = {"samples": job.samples, "max_tokens": job.max_tokens, "batch": int(batch)}
        folder = job.folder_in(bench.scratch)
        theirs = bench.sides.call("run_plain.generate", folder, path=job.model, dtype=jobs.dtype(), **given)
        return Figure(theirs.value / theirs.seconds, theirs.peak_gib)

    ours = Result(_named("SmolLM2", job), "tokens/s", Figure(tokens / outcome.seconds, outcome.peak_gib))
    yield from bench.beside(ours, "transformers", plain, batch)


def longer(bench: Bench, shape: Shape) -> Iterator[Result]:
    short = bench.job("dense", shape, 1 + bench.steps)
    long = replace(short, max_tokens=10 * short.max_tokens)
    ours = Result(_named("dense", long), "tokens/s", _rate(long, bench.treadle(long)))
    yield ours._replace(beside="a tenth of the length", theirs=_rate(short, bench.treadle(short)))


def _timed_job(bench: Bench, model: str, shape: Shape, examples: int = 0, **more: Any) -> Job:
    """Steps of under a second get three times as many."""
    brief = model != "SmolLM2" and shape[0] * shape[1] <= 8 and not bench.toy
    return bench.job(model, shape, 1 + bench.steps * (3 if brief else 1), examples, **more)


def _named(model: str, job: Job) -> str:
    return f"{model}, {job.prompts} x {job.samples} x {job.max_tokens}"


def _rate(job: Job, outcome: Outcome) -> Figure:
    return Figure(job.tokens_per_s(outcome), outcome.peak_gib)


def _seconds(steps: list[dict[str, float]]) -> float:
    return sum(step["timing_s/step"] for step in steps)


def _beside_limit(bench: Bench, ours: Result, job: Job, outcome: Outcome) -> Result:
    """The limit is for the very tokens of the timed steps. What prompts share at their start counts once."""
    seconds, critic = 0.0, job.keys.get("algorithm.advantage") == "gae"
    for step in range(1, job.steps):
        chats = [row["prompt"] for row in job.rows[step * job.prompts :][: job.prompts]]
        rows = bench.tokenizer(job.model).apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
        read = len({tuple(row[: at + 1]) for row in rows for at in range(len(row))})
        sampled = []
        for sample in workloads.read(outcome.folder / f"run/samples/train_{step + 1:06}.jsonl"):
            spans = [span for row in sample["rows"] for span in row["spans"]]
            sampled.append(sum(span["tokens"] for span in spans if span["trained"]))
            read += sum(span["tokens"] for span in spans if not span["trained"])
        seconds += bench.machine.step_seconds(job.model, read, sampled, critic=critic)
    most = ours.ours.value * _seconds(outcome.steps[1:]) / seconds
    return ours._replace(beside=f"limit at {bench.machine}", theirs=Figure(most))
