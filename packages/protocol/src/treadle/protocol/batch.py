"""`DataProto`, the only batch type."""

from __future__ import annotations

import bisect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from torch import Tensor

from treadle.protocol.runs import Runs, as_numpy, offsets_of, true_runs

if TYPE_CHECKING:
    from tensordict import TensorDict

Column = Tensor | np.ndarray  # a row field: a tensor, or an array of Python objects
Rows = int | slice | Sequence[int] | Tensor | np.ndarray


class DataProto:
    """Rows of tokens, never padded.

    A *token field* has an entry for each token, and may have trailing dimensions. All rows' entries
    lie in one flat tensor, cut by `offsets`. A *row field* has one value a row: numbers are a
    tensor, anything else an array of objects.

        batch["reward"]       a row field, or a token field as a jagged tensor
        batch[[2, 0]]         those rows: an index, a slice, indices or a mask
        batch.flat("logp")    a token field's flat values
        batch.padded("logp")  the same as `[rows, tokens]`
    """

    def __init__(
        self,
        offsets: Tensor,
        token_fields: Mapping[str, Tensor] | None = None,
        row_fields: Mapping[str, Any] | None = None,
    ) -> None:
        self.offsets = offsets  # [rows + 1], from 0
        self._cuts = offsets.numpy(force=True)  # the same on the host
        self.token_fields: dict[str, Tensor] = {}
        self.row_fields: dict[str, Column] = {}
        for name, values in (token_fields or {}).items():
            self.set_flat(name, values)
        for name, values in (row_fields or {}).items():
            self[name] = values

    @classmethod
    def from_lists(
        cls, token_fields: Mapping[str, Sequence[Any]], row_fields: Mapping[str, Any] | None = None
    ) -> DataProto:
        """Builds a batch from a list or tensor for each row of each token field."""
        first, *_ = token_fields
        lengths = [len(row) for row in token_fields[first]]
        flat = {}
        for name, rows in token_fields.items():
            if [*map(len, rows)] != lengths:
                raise ValueError(f"the rows of {name!r} and {first!r} have different lengths")
            # An empty list has no type of its own, and would turn integers into floats.
            filled = [
                row if isinstance(row, Tensor) else _tensor(row) for row in itertools.compress(rows, lengths)
            ]
            flat[name] = torch.cat(filled) if filled else torch.empty(0, dtype=torch.long)
        return cls(torch.from_numpy(offsets_of(np.array(lengths, np.int64))), flat, row_fields)

    @classmethod
    def concat(cls, batches: Sequence[DataProto]) -> DataProto:
        """The rows of all `batches`, which have the same fields unless they have no rows."""
        batches = [batch for batch in batches if len(batch)] or batches[:1]
        first = batches[0]
        for batch in batches:
            odd = batch.token_fields.keys() ^ first.token_fields.keys()
            if odd := odd | (batch.row_fields.keys() ^ first.row_fields.keys()):
                raise ValueError(f"only some of the batches have {sorted(odd)}")
        return cls(
            first._placed(offsets_of(np.concatenate([batch._sizes for batch in batches]))),
            {name: torch.cat([batch.flat(name) for batch in batches]) for name in first.token_fields},
            {name: _join([batch.row_fields[name] for batch in batches]) for name in first.row_fields},
        )

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    @property
    def _sizes(self) -> np.ndarray:
        """`lengths` on the host."""
        return self._cuts[1:] - self._cuts[:-1]

    def _placed(self, cuts: np.ndarray) -> Tensor:
        return torch.from_numpy(cuts).to(self.offsets.device)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __contains__(self, name: str) -> bool:
        return name in self.token_fields or name in self.row_fields

    def __repr__(self) -> str:
        fields = f"token_fields={list(self.token_fields)}, row_fields={list(self.row_fields)}"
        return f"DataProto(rows={len(self)}, tokens={self._cuts[-1]}, {fields})"

    # Fields

    @overload
    def __getitem__(self, key: str) -> Any: ...
    @overload
    def __getitem__(self, key: Rows) -> DataProto: ...
    def __getitem__(self, key: str | Rows) -> Any:
        if not isinstance(key, str):
            return self._take(key)
        if key in self.row_fields:
            return self.row_fields[key]
        # Without `max_seqlen`, padding a jagged tensor asks for rows x all tokens.
        return torch.nested.nested_tensor_from_jagged(
            self.flat(key), self.offsets, max_seqlen=_longest(self._sizes)
        )

    def __setitem__(self, name: str, values: Any) -> None:
        """Sets a token field from a jagged tensor, or else a row field."""
        if isinstance(values, Tensor) and values.is_nested:
            if not torch.equal(values.offsets(), self.offsets):  # type: ignore[attr-defined]
                raise ValueError(f"the rows of {name!r} do not have the batch's lengths")
            self.set_flat(name, values.values())
            return
        if len(values) != len(self):
            raise ValueError(f"{name!r} has {len(values)} values for {len(self)} rows")
        self.token_fields.pop(name, None)
        self.row_fields[name] = _column(values)

    def flat(self, name: str) -> Tensor:
        """A token field of all rows, end to end."""
        if name not in self.token_fields:
            raise KeyError(f"no token field {name!r} in {self}")
        return self.token_fields[name]

    def set_flat(self, name: str, values: Tensor) -> None:
        if len(values) != self._cuts[-1]:
            raise ValueError(f"{name!r} has {len(values)} values for {self._cuts[-1]} tokens")
        self.row_fields.pop(name, None)
        self.token_fields[name] = values

    def update(self, other: DataProto) -> None:
        """Takes the fields of `other`, which has the same rows."""
        for name, values in other.token_fields.items():
            self.set_flat(name, values)
        for name, column in other.row_fields.items():
            self[name] = column

    def select(self, *names: str) -> DataProto:
        """The same rows with only these fields."""
        rows = {name: self.row_fields[name] for name in names if name in self.row_fields}
        return DataProto(self.offsets, {name: self.flat(name) for name in names if name not in rows}, rows)

    def where(self, mask: str) -> DataProto:
        """The same rows with only the tokens at which the field `mask` is set."""
        starts, lengths, cuts = true_runs(self.flat(mask), self._cuts)
        runs = Runs(starts, offsets_of(lengths)[:-1], lengths, int(cuts[-1]))
        tokens = {name: runs.move(values) for name, values in self.token_fields.items()}
        return DataProto(self._placed(cuts), tokens, self.row_fields)

    def to(self, device: torch.device | str) -> DataProto:
        return DataProto(
            self.offsets.to(device),
            {name: values.to(device) for name, values in self.token_fields.items()},
            {name: v.to(device) if isinstance(v, Tensor) else v for name, v in self.row_fields.items()},
        )

    def tensordict(self) -> TensorDict:
        """A TensorDict of jagged tensors over the same memory. They share offsets, so they combine."""
        from tensordict import NonTensorStack, TensorDict  # slow to import

        fields = {name: self[name] for name in (*self.token_fields, *self.row_fields)}
        fields = {name: v if isinstance(v, Tensor) else NonTensorStack(*v) for name, v in fields.items()}
        return TensorDict(fields, batch_size=[len(self)])

    # The padded view

    def mask(self) -> Tensor:
        """`[rows, longest row]`, true where a padded field holds a token."""
        return torch.arange(_longest(self._sizes), device=self.offsets.device) < self.lengths[:, None]

    def padded(self, name: str, fill: float = 0) -> Tensor:
        """A token field as `[rows, longest row, ...]`, filled on the right. Gradients flow through it."""
        return self._padder()(self.flat(name), fill)

    def as_padded(self) -> dict[str, Any]:
        """Every token field padded, every row field, and `mask`."""
        pad = self._padder()
        tokens = {name: pad(values, 0) for name, values in self.token_fields.items()}
        return tokens | self.row_fields | {"mask": self.mask()}

    def set_padded(self, name: str, padded: Tensor, where: str | None = None) -> None:
        """Takes back a padded view of this batch, or one of `self.where(where)` with zeros elsewhere."""
        whole = self._cuts[:-1], self._sizes, self._cuts
        starts, lengths, kept = true_runs(self.flat(where), self._cuts) if where else whole
        shape = (len(self), _longest(np.diff(kept)))
        if padded.shape[:2] != shape:
            raise ValueError(f"{name!r} has the shape {tuple(padded.shape)}, not {shape}")
        rows = self._cuts.searchsorted(starts, side="right") - 1
        sources = rows * shape[1] + offsets_of(lengths)[:-1] - kept[rows]
        self.set_flat(name, Runs(sources, starts, lengths, int(self._cuts[-1])).move(padded.flatten(0, 1)))

    def _padder(self) -> Callable[[Tensor, float], Tensor]:
        lengths = self._sizes
        rows, width = len(self), _longest(lengths)
        runs = Runs(self._cuts[:-1], np.arange(rows) * width, lengths, rows * width)
        return lambda values, fill: runs.move(values, fill).view(rows, width, *values.shape[1:])

    # Rows

    def split(self, token_budget: int) -> list[DataProto]:
        """Consecutive parts of at most `token_budget` tokens. A longer row is a part by itself."""
        offsets, cuts = self._cuts.tolist(), [0]
        while (start := cuts[-1]) < len(self):
            cuts.append(max(start + 1, bisect.bisect_right(offsets, offsets[start] + token_budget) - 1))
        return [self[start:end] for start, end in itertools.pairwise(cuts)]

    def minibatches(
        self, size: int | None, epochs: int = 1, *, seed: int = 0, together: str | None = None
    ) -> Iterator[DataProto]:
        """Each row once an epoch, shuffled, `size` at a time; None is the whole batch.

        With `together`, rows that are equal in that field stay together, and count as one.
        """
        keys = np.asarray(self[together]) if together else np.arange(len(self))
        distinct, unit = np.unique(keys, return_inverse=True)
        random = np.random.default_rng(seed)
        for _ in range(epochs):
            if size is None or size >= len(distinct):
                yield self[:]
                continue
            part = random.permutation(len(distinct))[unit] // size
            for rows in np.split(part.argsort(kind="stable"), np.bincount(part).cumsum()[:-1]):
                yield self[rows]

    def _take(self, rows: Rows) -> DataProto:
        if isinstance(rows, int | np.integer):
            start = range(len(self))[rows]
            rows = slice(start, start + 1)
        if isinstance(rows, slice) and rows.step in (None, 1):  # a view
            start, stop, _ = rows.indices(len(self))
            cuts = self._cuts[start : max(start, stop) + 1]
            first, last = int(cuts[0]), int(cuts[-1])
            return DataProto(
                self._placed(cuts - first),
                {name: values[first:last] for name, values in self.token_fields.items()},
                {name: values[start:stop] for name, values in self.row_fields.items()},
            )
        chosen = rows.numpy(force=True) if isinstance(rows, Tensor) else rows
        index = np.array(np.arange(len(self))[chosen], ndmin=1)  # a copy: torch takes no negative strides
        lengths = self._sizes[index]
        cuts = offsets_of(lengths)
        runs = Runs(self._cuts[index], cuts[:-1], lengths, int(cuts[-1]))
        same = torch.from_numpy(index)  # torch would read an array as a list
        return DataProto(
            self._placed(cuts),
            {name: runs.move(values) for name, values in self.token_fields.items()},
            {name: v[same if isinstance(v, Tensor) else index] for name, v in self.row_fields.items()},
        )

    # Pickling. NumPy views, unlike tensors, travel as out-of-band buffers and leave behind the
    # rest of a sliced batch.

    def __getstate__(self) -> tuple[Any, ...]:
        fields = ({"": self.offsets}, self.token_fields, self.row_fields)
        return tuple({name: _to_wire(values) for name, values in part.items()} for part in fields)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        offsets, tokens, rows = ({name: _from_wire(*wire) for name, wire in part.items()} for part in state)
        self.offsets, self.token_fields, self.row_fields = offsets[""], tokens, rows
        self._cuts = self.offsets.numpy()


def _longest(lengths: np.ndarray) -> int:
    return int(lengths.max(initial=0))


def _tensor(values: Any) -> Tensor:
    """Python's floats become float32, as in `torch.tensor`, which reads lists more slowly."""
    tensor = torch.from_numpy(np.array(values))
    return tensor.float() if tensor.dtype == torch.float64 and not isinstance(values, np.ndarray) else tensor


def _column(values: Any) -> Column:
    if isinstance(values, Tensor) or (isinstance(values, np.ndarray) and values.dtype == object):
        return values
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        return _tensor(values)
    return np.fromiter(values, dtype=object, count=len(values))


def _join(columns: list[Any]) -> Column:
    if all(isinstance(column, Tensor) for column in columns):
        return torch.cat(columns)
    return _column([value for column in columns for value in column.tolist()])


def _to_wire(values: Column) -> tuple[np.ndarray, torch.dtype | None]:
    if not isinstance(values, Tensor):
        return values, None
    return as_numpy(values.detach().cpu().contiguous()), values.dtype


def _from_wire(array: np.ndarray, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return array
    if array.flags.writeable:
        return torch.from_numpy(array).view(dtype)
    with warnings.catch_warnings(action="ignore"):  # an object store's buffers are read-only
        return torch.from_numpy(array).view(dtype)
