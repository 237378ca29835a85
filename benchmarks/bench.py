"""What all features share: the models, the sides, and the form of a result."""

import functools
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import limits
import random_models
import transformers
import workloads
from jobs import Job
from sides import Outcome, Sides

from treadle.engines import models


class Figure(NamedTuple):
    value: float
    gib: float | None = None


class Result(NamedTuple):
    input: str
    unit: str  # more is better if it ends in /s
    ours: Figure
    beside: str = ""
    theirs: Figure | None = None


@dataclass
class Bench:
    gsm8k: list[workloads.Row]
    scratch: Path
    sides: Sides
    steps: int  # that are timed
    alone: bool
    toy: bool
    batches: list[str] | None  # for the peers to try, in place of the best that is known
    failures: int = 0
    _made: dict[Any, Any] = field(default_factory=dict)

    def once(self, name: object, make: Callable[[], Any]) -> Any:
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def scaled(self, size: int, least: int = 2) -> int:
        return min(size, max(size // 100, least)) if self.toy else size

    def model(self, name: str) -> str:
        """SmolLM2, or a random one of `random_models.FAMILIES`."""
        if name == "SmolLM2" and not self.toy:
            self.tokenizer(workloads.MODEL)  # both download, since the sides use no network
            self.once(name, lambda: bool(transformers.AutoModelForCausalLM.from_pretrained(workloads.MODEL)))
            return workloads.MODEL
        family = "dense" if name == "SmolLM2" else name
        texts = (row["question"] + workloads.REQUEST + row["answer"] for row in self.gsm8k)
        tokenizer = self.once("tokenizer", lambda: random_models.chat_tokenizer(texts, self.toy))
        return self.once(family, lambda: random_models.save_chat(family, tokenizer, self.folder(), self.toy))

    def tokenizer(self, model: str) -> Any:
        return self.once((model, "tokenizer"), lambda: transformers.AutoTokenizer.from_pretrained(model))

    @functools.cached_property
    def machine(self) -> limits.Machine:
        return limits.Machine.measure(models.default_device())

    def job(self, model: str, shape: tuple[int, int, int], steps: int, examples: int = 0, **more: Any) -> Job:
        """GRPO, unless `more` says otherwise. `shape` is prompts, samples and new tokens."""
        prompts, samples, tokens = map(self.scaled, shape)
        rows = workloads.prompts(self.gsm8k, prompts * steps, examples)
        return Job(more.pop("app", "ppo"), self.model(model), rows, prompts, samples, tokens, **more)

    def treadle(self, job: Job, *, fresh: bool = False) -> Outcome:
        return job.with_treadle(self.sides, self.scratch, fresh=fresh)

    def trl(self, job: Job, batch: str, *, fresh: bool = False) -> Outcome:
        rows, comma, flat = batch.partition(",")
        batch = f"{min(int(rows), job.prompts * job.samples)}{comma}{flat}"
        return job.with_trl(self.sides, self.scratch, batch, fresh=fresh)

    def beside(
        self, ours: Result, peer: str, measure: Callable[..., Figure], batch: str | None = None
    ) -> Iterator[Result]:
        """`ours` beside a peer. One that has a `batch` is given each of those to try, and its best counts."""
        if self.alone:
            yield ours
            return
        try:
            if batch is None:
                yield ours._replace(beside=peer, theirs=measure())
            else:
                theirs, best = max((measure(each), each) for each in self.batches or [batch])
                yield ours._replace(beside=f"{peer}, batch {best}", theirs=theirs)
        except Exception:
            self.fail()
            yield ours._replace(beside=f"{peer} FAILED")

    def fail(self) -> None:
        traceback.print_exc()
        self.failures += 1
