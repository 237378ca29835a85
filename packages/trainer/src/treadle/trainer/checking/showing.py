"""Shows a row as the model gets it, and how long the rows are."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.trainer.data import Example, Prompt
from treadle.trainer.data.conversations import Line
from treadle.trainer.data.store import Store

_SAMPLE = 10_000  # rows of a split
_PERCENTILES = {"least": 0, "50%": 50, "90%": 90, "99%": 99, "most": 100}
_SHOWN = 4000  # characters


def sample_of(rows: Sequence[Any]) -> list[Any]:
    """All, or of many an evenly spaced choice with the first and the last."""
    if len(rows) <= _SAMPLE or not isinstance(rows, Store):
        return list(rows)
    return list(rows.pick(np.linspace(0, len(rows) - 1, _SAMPLE, dtype=int).tolist()))


def describe_first(row: Prompt | Example, tokenizer: Any) -> str:
    if isinstance(row, Prompt):
        text = _shortened(tokenizer.decode(row.tokens.tolist()))
        answer = "" if row.ground_truth is None else f"\nIts answer is {row.ground_truth!r:.200}."
        return f"{row.place}, as the model gets it:\n{text}{answer}"
    lines = "\n\n".join(_shortened(_marked(line, tokenizer)) for line in row.lines)
    return f"{row.place}, with the trained tokens in [[ ]]:\n{lines}"


def describe_lengths(samples: Mapping[str, Sequence[Any]], counts: Mapping[str, int]) -> tuple[str, int]:
    """A table, and the most tokens in a row."""
    table, most = [["tokens", "rows", *_PERCENTILES]], 0
    for split, rows in samples.items():
        if isinstance(rows[0], Prompt):
            sizes = {"": [len(row.tokens) for row in rows]}
        else:
            sizes = {
                "": [max(len(line.tokens) for line in row.lines) for row in rows],
                ", trained": [sum(int(line.trained.sum()) for line in row.lines) for row in rows],
            }
        most = max(most, *sizes[""])
        for what, values in sizes.items():
            figures = np.percentile(values, list(_PERCENTILES.values()), method="nearest")
            table.append([f"data.{split}{what}", f"{counts[split]:,}", *(f"{each:,}" for each in figures)])
    note = f"\nAll rows were checked. The figures are of {_SAMPLE:,} evenly spaced ones."
    return as_table(table) + note * (max(counts.values()) > _SAMPLE), most


def as_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for first, *rest in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def _marked(line: Line, tokenizer: Any) -> str:
    parts = []
    for trained, run in itertools.groupby(range(len(line.tokens)), line.trained.__getitem__):
        text = tokenizer.decode(line.tokens[list(run)].tolist())
        parts.append(f"[[{text}]]" if trained else text)
    return "".join(parts)


def _shortened(text: str) -> str:
    if len(text) <= _SHOWN:
        return text
    return f"{text[: _SHOWN // 2]}\n({len(text) - _SHOWN:,} characters are left out)\n{text[-_SHOWN // 2 :]}"
