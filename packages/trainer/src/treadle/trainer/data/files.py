"""Reads the rows of a file, a URL, a hub data set or a Python object, a few at a time."""

import contextlib
import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from treadle.protocol import UserError
from treadle.trainer.config import Rows
from treadle.trainer.storage import is_url, opened

Placed = Iterable[tuple[str, Any]]  # rows, each after its place

_BATCH = 256  # rows that Arrow gives at once; they may hold images
_BLOCK = 2**20  # bytes or characters that are read at once
_LONGEST_ROW = 2**28  # characters, in a JSON array
_SPACE = re.compile(r"[ \t\r\n]*")


class Cells(dict[str, Any]):
    """A row of a CSV file. Its values are all text, and a cell with no value is empty text."""


def read_rows(source: str | Rows, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place, for messages. Rows count from 1; in JSON Lines they are the lines.

    Args:
        split: `train` or `val`, for a hub id that names none.
    """
    try:
        for place, row in _rows(source, split):
            if not isinstance(row, dict):
                raise UserError(f"{place}: a row is an object with named columns, not {row!r:.60}.")
            yield place, row
    except UnicodeDecodeError:
        raise UserError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{source}: a row is nested too deeply.") from None
    except OSError as error:
        raise UserError(f"data.{split}: cannot read {source}: {error.strerror or error}") from None


def _rows(source: str | Rows, split: str) -> Placed:
    if isinstance(source, Rows):
        rows = source.rows
        return _placed(f"data.{split}", _data_set(rows) if hasattr(rows, "with_format") else rows)
    if reader := _reader(source):
        return reader(source)
    if Rows.describes(source):
        raise UserError(f"data.{split}: this run's rows came from Python. Run that program, or name a file.")
    if is_url(source) or Path(source).is_file():
        raise UserError(f"{source}: the name must end in one of {', '.join(_READERS)}.")
    return _hub(source, split)


def name_in(source: str) -> Path:
    """Without the query of a web address, which may hold a signature that changes."""
    return Path(source.partition("?")[0] if source.startswith(("http://", "https://")) else source)


def _reader(path: str) -> Callable[[str], Placed] | None:
    return _READERS.get(name_in(path).suffix.lower())


def _placed(name: str, rows: Iterable[Any]) -> Placed:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


@contextlib.contextmanager
def _text(path: str, newline: str | None = None) -> Iterator[IO[str]]:
    with opened(path) as file:
        yield io.TextIOWrapper(file, "utf-8-sig", newline=newline)


def _json_lines(path: str) -> Placed:
    with _text(path) as lines:
        for place, line in _placed(path, lines):
            try:
                if not line.isspace():
                    yield place, json.loads(line)
            except json.JSONDecodeError as error:
                hint = " A file that holds one array must be named .json." * (line.strip() in ("[", "[{"))
                raise UserError(
                    f"{place}: not valid JSON. {error.msg}: column {error.pos + 1}.{hint}"
                ) from None


def _json(path: str) -> Placed:
    """An array of rows, or a single one. `Dataset.to_json` writes JSON Lines, whatever the name."""
    with _text(path) as file:
        start = file.read(_BLOCK).lstrip()
        if start.startswith("["):
            yield from _array(path, start[1:], file)
        elif start.partition("\n")[0].rstrip().endswith("}") or "\n" not in start:
            yield from _json_lines(path)
        else:
            file.seek(0)
            try:
                yield from _placed(path, [json.load(file)])
            except json.JSONDecodeError as error:
                raise UserError(f"{path}: not valid JSON. {error}.") from None


def _array(path: str, text: str, file: IO[str]) -> Placed:
    """The items of an array, of which `text` has been read after the bracket. `json.load` would hold all."""
    decode, at = json.JSONDecoder().raw_decode, 0

    def after_space(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    if text.strip() == "]":
        return
    for number in itertools.count(1):
        while True:
            try:
                row, end = decode(text, after_space(at))
                if text[(end := after_space(end)) : end + 1] in (",", "]"):
                    break
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
            except json.JSONDecodeError as error:  # the row may go on in the next block
                if len(text) - at > _LONGEST_ROW or not (more := file.read(max(_BLOCK, len(text) - at))):
                    found = text[error.pos : error.pos + 40]
                    raise UserError(f"{path}, row {number}: not valid JSON. {error.msg}: {found!r}") from None
                text, at = text[at:] + more, 0
        yield f"{path}, row {number}", row
        at = end + 1
        if text[end] == "]":
            break
    if (text[at:] + file.read(_BLOCK)).strip():
        raise UserError(f"{path}: not valid JSON. There is more after the array.")


def _parquet(path: str) -> Placed:
    import pyarrow.parquet  # slow to import

    with opened(path) as file:
        try:
            # By default it reads a row group at once, which may be the whole file.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_BLOCK, pre_buffer=False)
            batches = table.iter_batches(_BATCH, use_threads=False)
            yield from _placed(path, (row for batch in batches for row in batch.to_pylist()))
        except pyarrow.ArrowException as error:
            raise UserError(f"{path}: not valid Parquet. {error}") from None


def _csv(path: str) -> Placed:
    """Every cell stays text, so that answers such as 007 and NA survive. The header is row 1."""
    csv.field_size_limit(sys.maxsize)
    with _text(path, newline="") as file:
        first = next((line for line in file if line.strip()), "")
        file.seek(0)
        delimiter = max(",;\t", key=first.count)
        if first.strip("\r\n") == f"sep={delimiter}":  # Excel's hint, which is no row
            file.readline()
        # Only a header with a space after each delimiter shows that such spaces are no part of the cells.
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=f"{delimiter} " in first, strict=True)
        header: list[str] = []
        try:
            for place, cells in _placed(path, reader):
                if not any(map(str.strip, cells)):
                    continue
                if not header:
                    header = [cell.strip() for cell in cells]
                    if repeated := [name for name in header if name and header.count(name) > 1]:
                        raise UserError(f"{path}: two columns are named {repeated[0]!r}.")
                elif len(cells) != len(header):
                    raise UserError(
                        f"{place}: {len(cells)} cells, but the header has {len(header)}: {header!r:.200}."
                    )
                else:
                    named = zip(header, cells, strict=True)
                    yield place, Cells((name, cell.replace("\r\n", "\n")) for name, cell in named if name)
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: not valid CSV: {error}.") from None


_READERS = {".jsonl": _json_lines, ".json": _json, ".parquet": _parquet, ".csv": _csv, ".tsv": _csv}


def _hub(source: str, split: str) -> Placed:
    """`source` is `name`, `name:subset` or `name:subset:split`."""
    name, subset, named, *_ = [*source.split(":"), "", ""]
    try:
        splits = _splits(name, subset or None)
    except Exception as error:  # the hub's client has exception classes of its own
        raise UserError(
            f"data.{split}: {source} is no file, and does not load as a data set: {error}"
        ) from None
    wanted = [named] if named else ["train"] if split == "train" else ["validation", "test"]
    if not (found := [splits[choice] for choice in wanted if choice in splits]):
        raise UserError(
            f"data.{split}: {source} has the splits {', '.join(splits)}. Write {name}:{subset}:SPLIT."
        )
    if isinstance(found[0], list):
        return (placed for path in found[0] for placed in _rows(path, split))
    return _placed(source, _data_set(found[0]))


def _splits(name: str, subset: str | None) -> dict[str, Any]:
    """Each as a `Dataset`, or as its CSV files, in which `datasets` would read 007 as 7 and NA as null."""
    import datasets  # slow to import

    if any(Path(name, mark).is_file() for mark in ("dataset_dict.json", "state.json")):
        saved = datasets.load_from_disk(name)
        return saved if isinstance(saved, dict) else dict.fromkeys(["train", "test"], saved)
    files = datasets.load_dataset_builder(name, subset).config.data_files or {}
    if files and all(_reader(path) is _csv for paths in files.values() for path in paths):
        return {str(split): list(paths) for split, paths in files.items()}
    return datasets.load_dataset(name, subset)


def _data_set(rows: Any) -> Iterator[Any]:
    """As Arrow holds them: `datasets` would decode images, whose faults would then name no row."""
    if getattr(rows, "format", {}).get("type") == "custom":  # another format would drop its transform
        return iter(rows)
    return (row for table in rows.with_format("arrow").iter(_BATCH) for row in table.to_pylist())
