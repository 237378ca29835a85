"""Checks every row once, and keeps the rows on disk until they are drawn."""

import hashlib
import itertools
import os
import pickle
import struct
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

from treadle.protocol import UserError
from treadle.trainer.config import DataOptions
from treadle.trainer.data.files import read_rows
from treadle.trainer.data.lengths import Draft, Lengths


class Item(Protocol):
    """A prompt or an example."""

    @property
    def identity(self) -> bytes:
        """All of it that the model sees."""


T = TypeVar("T", bound=Item)

_CHUNK = 256  # rows that are checked at once
_SPAN = struct.Struct("QQ")  # where a row starts in the file of rows, and its size


class Maker(Protocol[T]):
    """Turns the rows of one split into prompts or examples."""

    noun: str  # what it makes, in the plural
    tokenizer: Any
    safe_size: int | None  # up to this `size`, nothing is too long

    def draft(self, place: str, row: dict[str, Any], source: object) -> Draft:
        """All the checks that need no template and no tokenizer. It runs for every row, so it is quick."""

    def make(self, drafts: Sequence[Draft]) -> list[T]: ...

    def size(self, item: T) -> int:
        """The tokens of the draft's texts and of what the template puts around them."""

    def excess(self, item: T) -> str | None:
        """In what way it is too long, if it is."""


class Store(Sequence[T]):
    """The rows of `data.train` or `data.val` that are not too long, in the order of their files.

    They lie in temporary files without a name, so that nothing is left behind, and a source may change or
    go away during a run. A row that had to be tokenised at the start is kept so.
    """

    def __init__(self, options: DataOptions, split: str, maker: Maker[T]) -> None:
        self.counts: list[int] = []  # of each source
        self.dropped = 0
        self.longest = 0  # at least the `size` of each; exact if that is over the maker's `safe_size`
        self._maker, self._sources = maker, options.sources(split)
        self._drops = options.overlong == "drop"
        self._digest = hashlib.sha256()
        self._last_excess = ""
        try:
            self._rows, self._spans = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
            for file in (self._rows, self._spans):
                weakref.finalize(self, file.close)
            self._read(split)
        except OSError as error:
            raise UserError(
                f"data.{split}: cannot keep the rows in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room."
            ) from None
        if self.dropped and not self:
            raise UserError(
                f"data.{split}: all {self.dropped:,} {maker.noun} are too long.\n{self._last_excess}"
            )
        if split == "train" and options.weights and 0 in self.counts:
            raise UserError(
                f"data.weights: all {maker.noun} of {self._sources[self.counts.index(0)]} are too long."
            )

    def __len__(self) -> int:
        return sum(self.counts)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return self._take(chosen) if isinstance(chosen, range) else self._take([chosen])[0]

    def __iter__(self) -> Iterator[T]:
        return self.pick(range(len(self)))

    def pick(self, indices: Sequence[int]) -> Iterator[T]:
        """The rows at `indices`, which are tokenised many at a time."""
        for start in range(0, len(indices), _CHUNK):
            yield from self._take(indices[start : start + _CHUNK])

    def fingerprint(self) -> str:
        """Changes with the text of any row, and through the first row's tokens with the templates."""
        return hashlib.sha256(self._digest.digest() + self[0].identity).hexdigest()

    def _read(self, split: str) -> None:
        lengths = Lengths(self._maker.tokenizer)
        for number, source in enumerate(self._sources):
            self.counts.append(0)
            rows, dropped = read_rows(source, split), self.dropped
            while chunk := list(itertools.islice(rows, _CHUNK)):
                self._add(chunk, number, lengths)
            if not self.counts[-1] and self.dropped == dropped:
                raise UserError(f"data.{split}: {source} has no rows.")
        self._rows.flush()
        self._spans.flush()

    def _add(self, chunk: list[tuple[str, dict[str, Any]]], source: int, lengths: Lengths) -> None:
        maker = self._maker
        drafts = [maker.draft(place, row, self._sources[source]) for place, row in chunk]
        made: dict[int, T] = {}

        def measure(indices: list[int]) -> list[int]:
            made.update(zip(indices, maker.make([drafts[index] for index in indices]), strict=True))
            return [maker.size(made[index]) for index in indices]

        sizes, start = lengths.of(drafts, measure, maker.safe_size), self._rows.tell()
        for index, (place, row) in enumerate(chunk):
            if (item := made.get(index)) is not None and (excess := maker.excess(item)):
                self._last_excess = f"{place}: {excess}."
                if not self._drops:
                    raise UserError(
                        f"{self._last_excess}\n"
                        "Raise the limit, or set data.overlong=drop to leave such rows out."
                    )
                self.dropped += 1
                continue
            shape, texts, _ = drafts[index]
            # Which rows are tokenised depends on the limits, which a resume may change.
            self._digest.update(
                made[index].identity if shape is None else "\0".join([shape, *texts, "\0"]).encode()
            )
            size = self._rows.write(_pickled(place, (item, None if index in made else (place, row, source))))
            self._spans.write(_SPAN.pack(start, size))
            start += size
            self.counts[-1] += 1
            self.longest = max(self.longest, sizes[index])

    def _take(self, indices: Sequence[int]) -> list[T]:
        records = []
        for index in indices:
            start, size = _SPAN.unpack(os.pread(self._spans.fileno(), _SPAN.size, _SPAN.size * index))
            records.append(pickle.loads(os.pread(self._rows.fileno(), size, start)))
        rows = [row for _, row in records if row]
        made = self._maker.make([self._maker.draft(place, row, self._sources[at]) for place, row, at in rows])
        for (place, *_), item in zip(rows, made, strict=True):
            if excess := self._maker.excess(item):
                raise UserError(f"{place}: {excess}. The chat template makes it longer than others like it.")
        fresh = iter(made)
        return [next(fresh) if row else item for item, row in records]


def _pickled(place: str, value: object) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{place}: a column cannot be stored: {error}") from None
