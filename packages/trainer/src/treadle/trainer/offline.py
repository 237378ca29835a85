"""The feed of a run whose responses are in its data."""

import contextlib
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.protocol import DataProto, on_compute_thread
from treadle.trainer.checkpoints import Checkpoints
from treadle.trainer.config import ExampleConfig
from treadle.trainer.data import Conversations, Example, read_examples
from treadle.trainer.data.pictures import decode
from treadle.trainer.feed import Feed, Measure
from treadle.trainer.record import Record
from treadle.trainer.run import Run, open_with

_VALIDATED_AT_ONCE = 256  # examples, unless a step has more


def open_examples(config: ExampleConfig) -> contextlib.AbstractAsyncContextManager[Run]:
    """Checks the folder, the data and the cluster. No weights have loaded when it yields."""
    return open_with(config, Offline(config))


class Offline(Feed):
    """The rows of an example are neighbours, and are one of the batch's `groups`."""

    def __init__(self, config: ExampleConfig) -> None:
        self._config = config
        self._size = config.run.prompts_per_step
        self._drawn = 0

    async def read(self, record: Record, cleanup: contextlib.AsyncExitStack) -> None:
        self._record = record
        self.inputs = read_examples(self._config, record.display.say)
        self._end = self._config.epochs * len(self.inputs.train)

    async def start(self, checkpoints: Checkpoints) -> int:
        steps = self.last_step(0)
        checkpoints.add_part("examples", self)
        return steps

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]

    def last_step(self, step: int) -> int:
        left = max(self._end - self._drawn, 0)
        return math.ceil(min(self._config.run.steps or math.inf, step + left / self._size))

    async def next(self, step: int) -> DataProto:
        draws = range(self._drawn, int(min(self._drawn + self._size, self._end)))
        with self._record.metrics.timing("data"):
            self._batch = await on_compute_thread(
                lambda: self._as_batch([self.inputs.train[at] for at in draws])
            )
        self._drawn = draws.stop
        return self._batch

    async def end_step(self, step: int, began: float) -> None:
        batch, seconds = self._batch, time.perf_counter() - began
        tokens = len(batch.flat("tokens"))
        self._record.metrics.log(
            {
                "training/epoch": (self._drawn - 1) // len(self.inputs.train),
                "timing_s/step": seconds,
                "perf/total_num_tokens": tokens,
                "perf/trained_tokens": int(batch.flat("loss_mask").sum()),
                "perf/throughput": tokens / seconds,
            }
        )

    async def validate(self, step: int, measure: Measure | None) -> float | None:
        assert measure
        metrics, score = await measure.over(self._held_out())
        self._record.metrics.log(metrics)
        return score

    def complete(self, model: Path) -> None:
        super().complete(model)
        if not self._config.classifies:
            Conversations(self._config, self.inputs.tokenizer).declare_end(model)

    def _held_out(self) -> Iterator[tuple[str, DataProto]]:
        examples = iter(self.inputs.val)
        while chunk := list(itertools.islice(examples, max(self._size, _VALIDATED_AT_ONCE))):
            sources = defaultdict(list)
            for example in chunk:
                sources[example.data_source].append(example)
            yield from ((source, self._as_batch(part)) for source, part in sources.items())

    def _as_batch(self, examples: Sequence[Example]) -> DataProto:
        lines = [line for example in examples for line in example.lines]
        groups = [number for number, example in enumerate(examples) for _ in example.lines]
        batch = DataProto.from_lists(
            {
                "tokens": [line.tokens.astype(int) for line in lines],
                "loss_mask": [line.trained for line in lines],
            },
            {
                "groups": groups,
                "prompt_lengths": [int(examples[at].lines[0].trained.argmax()) for at in groups],
            },
        )
        if process := self.inputs.processor:
            images = [tuple(map(process, decode(each.place, each.images))) for each in examples]
            batch["images"] = [images[at][: line.images] for at, line in zip(groups, lines, strict=True)]
        return batch
