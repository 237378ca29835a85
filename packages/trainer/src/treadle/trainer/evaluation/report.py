"""Adds up the prompts of each data source, and gives the table and the JSON file."""

import json
import math
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from treadle.protocol import UserError
from treadle.trainer.config import as_plain, fit_to_show
from treadle.trainer.evaluation.estimators import Mean, majority, pass_at
from treadle.trainer.evaluation.options import EvalOptions
from treadle.trainer.evaluation.responses import Scored
from treadle.trainer.folder import replacing

_OPENING = '{\n  "written_by": "treadle eval",'  # only a file that starts so is replaced


class Report:
    """Its file is checked at once, before there is work to lose. `config` has `eval` and `run`."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._options: EvalOptions = config.eval
        self._file: Path = config.eval.to or config.run.dir / "eval.json"
        self._sources: dict[str, _Source] = defaultdict(lambda: _Source(self._options))
        self._claim()

    def add(self, row: Scored) -> None:
        self._sources[row.data_source].add(row)

    def write(self) -> None:
        sources = dict(sorted(self._sources.items()))
        if not any(source.responses > source.failures for source in sources.values()):
            failure = next(iter(sources.values())).failure
            raise UserError(f"reward.function: it failed for every response, such as this:\n{failure}")
        results = {name: source.results() for name, source in sources.items()}
        whole = {"written_by": "treadle eval", "sources": results, "config": as_plain(self._config)}
        self._claim()
        with replacing(self._file) as draft:
            draft.write_text(json.dumps(whole, indent=2, default=str) + "\n")

        # Data sources and failures are the user's text, which must not be read as markup.
        console = Console(markup=False, emoji=False, highlight=False)
        console.print(_table(results, self._options.confidence))
        for name, source in sources.items():
            for note in source.notes():
                console.print(fit_to_show(f"{name}: {note}", self._config), style="yellow", soft_wrap=True)
        console.print(f"The figures are in {self._file}.", soft_wrap=True)

    def _claim(self) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            if self._file.exists():
                with self._file.open("rb") as file:
                    if file.read(len(_OPENING)) != _OPENING.encode():
                        raise UserError(
                            f"{self._file} is there, and this command did not write it. Set another eval.to."
                        )
        except OSError as error:
            raise UserError(f"eval.to: cannot write {self._file}: {error.strerror}.") from None
        if self._file == getattr(self._config, "output", None):
            raise UserError(f"eval.to: {self._file} is where the responses go. Set another.")


class _Source:
    def __init__(self, options: EvalOptions) -> None:
        self._options = options
        self.responses = self.failures = 0
        self.failure = ""
        self._samples: Counter[int] = Counter()  # the prompts with each number of responses
        self._tallies: Counter[tuple[int, int]] = Counter()  # by their scored and their right responses
        self._mean, self._majority, self._length, self._cut = Mean(), Mean(), Mean(), Mean()
        self._votes = False  # whether the reward tells answers
        self._best = -math.inf

    def add(self, row: Scored) -> None:
        options = self._options
        self._samples[len(row.scores)] += 1
        self.responses += len(row.scores)
        for length in row.lengths:
            self._length.add(length)
        for reason in row.stop_reasons:
            self._cut.add(reason in ("length", "context"))
        values, answers = [], []
        for score, answer, failure in zip(row.scores, row.answers, row.failures, strict=True):
            if score is None:
                self.failures += 1
                self.failure = self.failure or f"{row.place}: {failure or 'it has no reward'}"
            elif options.figure not in score:
                raise UserError(
                    f"eval.figure: the reward of {row.place} has no {options.figure!r}, "
                    f"only {', '.join(score)}."
                )
            if (value := score[options.figure] if score else options.failed_score) is not None:
                values.append(value)
                answers.append(answer)
        if values:
            right = [value >= options.threshold for value in values]
            self._mean.add(statistics.fmean(values))
            self._tallies[len(right), sum(right)] += 1
            self._majority.add(majority(answers, right))
            self._votes |= any(answer is not None for answer in answers)
            self._best = max(self._best, *values)

    def results(self) -> dict[str, Any]:
        fewest, most = min(self._samples), max(self._samples)
        samples = most if fewest == most else f"{fewest}-{most}"
        means = {f"mean@{samples}": self._mean}
        powers = (4**power for power in range(fewest.bit_length()))
        for k in sorted({*self._options.k} or {fewest, *(k for k in powers if k < fewest)}):
            mean = means[f"pass@{k}"] = Mean()
            for (scored, right), prompts in sorted(self._tallies.items()):
                value = pass_at(min(k, scored), scored, right)
                for _ in range(prompts):
                    mean.add(value)
        if self._votes and most > 1:
            means[f"maj@{samples}"] = self._majority
        figures = {}
        for name, mean in means.items() if self._mean.count else ():
            low, high = mean.interval(self._options.confidence)
            figures[name] = {"value": mean.value, "low": low, "high": high}
        return {
            "prompts": self._samples.total(),
            "scored_prompts": self._mean.count,
            "responses": self.responses,
            "failures": self.failures,
            "mean_length": self._length.value if self._length.count else None,
            "truncated": self._cut.value if self._cut.count else None,
            "figures": figures,
        }

    def notes(self) -> list[str]:
        notes, options = [], self._options
        if self.failures:
            fate = "are left out" if options.failed_score is None else f"count as {options.failed_score:g}"
            notes.append(
                f"the reward failed for {self.failures:,} of {self.responses:,} responses, which {fate} "
                f"(eval.failed_score). One of them: {self.failure}"
            )
        if self._cut.count and self._cut.value:
            notes.append(f"{self._cut.value:.1%} of the responses were cut off at the limit of tokens.")
        if 0 < self._best < options.threshold:
            notes.append(f"no response reaches eval.threshold ({options.threshold:g}), so none is right.")
        if self._mean.count and max(self._samples) > 1 and not self._votes:
            notes.append("there is no majority vote, since the reward returns no answer as 'pred'.")
        return notes


def _table(results: dict[str, dict[str, Any]], confidence: float) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("data source", overflow="fold")
    for name in ("prompts", "failed", "figure", "value", f"{100 * confidence:g}% interval"):
        table.add_column(name, justify="left" if name == "figure" else "right", no_wrap=True)
    for source, result in results.items():
        start = [fit_to_show(source), f"{result['prompts']:,}", f"{result['failures']:,}"]
        for name, figure in result["figures"].items():
            table.add_row(
                *start, name, f"{figure['value']:.3f}", f"{figure['low']:.3f} to {figure['high']:.3f}"
            )
            start = ["", "", ""]
        if not result["figures"]:
            table.add_row(*start)
    return table
