"""Which row comes when."""

import hashlib
import itertools
import math
import tempfile
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from treadle.trainer.data.store import Store

_PIECE = 2**16


class PromptOrder:
    """The prompts or examples, epoch after epoch. A draw's number alone gives its row: it is all the state.

    Args:
        shares: the number of rows and the weight of each source. Each source then has passes of its own.
    """

    def __init__(
        self, prompts: Sequence[Any], *, shuffle: bool, seed: int, shares: Sequence[tuple[int, float]] = ()
    ) -> None:
        self.prompts = prompts
        self._length = len(prompts)
        counts = [count for count, _ in shares] or [len(prompts)]
        self._starts = [0, *itertools.accumulate(counts)]
        self._passes = [
            _Passes(count, seed if shuffle else None, source) for source, count in enumerate(counts)
        ]
        weights = [Fraction(str(weight)) for _, weight in shares]
        self._shares = [weight / sum(weights) for weight in weights]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, draw: int) -> Any:
        source, draw = self._source_of(draw) if self._shares else (0, draw)
        return self.prompts[self._starts[source] + self._passes[source][draw]]

    def fingerprint(self) -> str:
        """Changes if a row's text does, or their number or their places."""
        assert isinstance(self.prompts, Store)
        return ":".join(["texts", self.prompts.fingerprint(), *map(str, self._starts[1:-1])])

    def has_fingerprint(self, saved: str) -> bool:
        if saved.startswith("texts:"):
            return saved == self.fingerprint()
        digest = hashlib.sha256()  # as the first release made it, from the tokens of all rows
        for prompt in self.prompts:
            digest.update(prompt.identity)
        return saved == digest.hexdigest()

    def _source_of(self, draw: int) -> tuple[int, int]:
        """The source of a draw, and the number of that source's earlier draws.

        Draw `k` of a source is due at the time `(k + 1/2) / share`, and all are taken in order of time. By
        the time `t` about `t` are due, give or take half a draw for each source.
        """
        half, shares = Fraction(1, 2), self._shares
        taken = [math.floor(max(draw - len(shares), 0) * share + half) for share in shares]
        while True:
            source = min(range(len(shares)), key=lambda each: (taken[each] + half) / shares[each])
            if sum(taken) == draw:
                return source, taken[source]
            taken[source] += 1


class _Passes:
    """The indices of `count` rows, pass after pass. The table of a pass is mapped from a file."""

    def __init__(self, count: int, seed: int | None, source: int) -> None:
        self._count, self._seed, self._source = count, seed, source
        self._pass = -1
        if seed is not None:
            with tempfile.TemporaryFile() as file:
                self._table = np.asarray(np.memmap(file, np.uint32, "w+", shape=count))

    def __getitem__(self, draw: int) -> int:
        number, index = divmod(draw, self._count)
        if self._seed is None:
            return index
        if number != self._pass:
            for start in range(0, self._count, _PIECE):
                self._table[start : start + _PIECE] = np.arange(start, min(start + _PIECE, self._count))
            # Checkpoints hold only a number of draws, so this order can never change.
            entropy = [self._seed, number, self._source] if self._source else [self._seed, number]
            np.random.default_rng(entropy).shuffle(self._table)
            self._pass = number
        return int(self._table[index])
