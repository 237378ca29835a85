"""Finds the rows that may be too long, while tokenising few of them.

A row's tokens are those of its words, which are counted once for each word, and those that the template adds,
which are learned from other rows of the same shape.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_SAMPLE = 1024  # the first rows, which are all tokenised
_OF_EACH_SHAPE = 16  # and so are the first of each shape
_MOST_WORDS, _LONGEST_WORD = 2**16, 48
_SERIAL = re.compile(r"\d{4}")  # such a word seldom comes again


class Draft(NamedTuple):
    """A checked row that is not yet tokenised."""

    shape: str | None  # equal for rows to which the template adds the same; None if the texts are not all
    texts: Sequence[str]
    value: Any  # for its maker


class _Words(dict[str, int]):
    """The tokens of each word after a space. One that is not remembered counts a token for each byte."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._new: dict[str, str] = {}
        self[""] = 2  # a second space, which may also part the next word from its own

    def __missing__(self, word: str) -> int:
        if (
            len(self) + len(self._new) < _MOST_WORDS
            and len(word) <= _LONGEST_WORD
            and not _SERIAL.search(word)
        ):
            self._new[word] = f" {word}"
        return len(word.encode()) + 1

    def counts(self, texts: Sequence[str]) -> list[int]:
        """New words are learned together, since a call to the tokenizer costs several times what one does."""
        counts = [sum(map(self.__getitem__, text.split(" "))) for text in texts]
        new, self._new = self._new, {}
        self.update(zip(new, _counts(self._tokenizer, [*new.values()]), strict=True))
        return self.counts(texts) if new else counts


@dataclass
class _Shape:
    """What the rows of one shape that were tokenised have shown."""

    rows: int = 0
    most: int = 0  # the largest count of words' tokens
    most_added: int = 0  # tokens beyond that count
    all_added: int = 0

    def bound(self, count: int, texts: int) -> int:
        """It allows for tokens that span a space or a text's edge, and for how much the template varies."""
        varies = self.most_added - self.all_added // self.rows
        return count + self.most_added + varies + count // 32 + 4 * texts


class Lengths:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._words = _Words(tokenizer)
        self._shapes: dict[str | None, _Shape] = defaultdict(_Shape)
        self._rows = 0

    def of(
        self, drafts: Sequence[Draft], measure: Callable[[list[int]], list[int]], safe: int | None
    ) -> list[int]:
        """For each draft its size, or a bound of it that is at most `safe`.

        Args:
            measure: gives the true sizes of the drafts with these indices.
        """
        counts = self._words.counts([" ".join(draft.texts) for draft in drafts])
        shapes = [self._shapes[draft.shape] for draft in drafts]
        samples = []
        for index, (draft, count, shape) in enumerate(zip(drafts, counts, shapes, strict=True)):
            # The longest so far shows whether the template adds more to longer texts, as by repeating them.
            if not draft.shape or self._rows < _SAMPLE or shape.rows < _OF_EACH_SHAPE or count > shape.most:
                samples.append(index)
                shape.rows, shape.most = shape.rows + 1, max(shape.most, count)
        self._rows += len(drafts)

        sizes = dict(zip(samples, measure(samples), strict=True))
        exact = _counts(self._tokenizer, [text for index in samples for text in drafts[index].texts])
        for index, size in sizes.items():
            # A count may be far too high, which would hide what the template adds.
            least = min(counts[index], sum(itertools.islice(exact, len(drafts[index].texts))))
            shape, added = shapes[index], max(size - least, 0)
            shape.most_added, shape.all_added = max(shape.most_added, added), shape.all_added + added
        bounds = [
            shape.bound(count, len(draft.texts))
            for draft, count, shape in zip(drafts, counts, shapes, strict=True)
        ]
        if safe is not None:
            near = [index for index, bound in enumerate(bounds) if bound > safe and index not in sizes]
            sizes.update(zip(near, measure(near), strict=True))
        return [sizes.get(index, bound) for index, bound in enumerate(bounds)]


def _counts(tokenizer: Any, texts: list[str]) -> Iterator[int]:
    if texts:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        yield from map(len, tokenizer(texts, **options)["input_ids"])
