"""Reads the rows of a file, a URL or a hub data set."""

import contextlib
import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from treadle.protocol import UserError
from treadle.trainer.storage import is_url, opened

Numbered = Iterable[tuple[int, Any]]


def read_rows(source: str, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place, for messages. Rows count from 1; in JSON Lines they are the lines.

    Args:
        split: `train` or `val`, for a hub id that names none.
    """
    readers = {".jsonl": _json_lines, ".json": _json, ".parquet": _parquet, ".csv": _csv, ".tsv": _csv}
    reader = readers.get(Path(source).suffix.lower())
    if reader is None and (is_url(source) or Path(source).is_file()):
        raise UserError(f"{source}: the name must end in one of {', '.join(readers)}.")
    try:
        for number, row in reader(source) if reader else _hub(source, split):
            if not isinstance(row, dict):
                raise UserError(
                    f"{source}, row {number}: a row is an object with named columns, not {row!r:.60}."
                )
            yield f"{source}, row {number}", row
    except UnicodeDecodeError:
        raise UserError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"data.{split}: cannot read {source}: {error.strerror or error}") from None


@contextlib.contextmanager
def _text(path: str, newline: str | None = None) -> Iterator[IO[str]]:
    with opened(path) as file:
        yield io.TextIOWrapper(file, "utf-8-sig", newline=newline)


def _json_lines(path: str) -> Numbered:
    with _text(path) as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{path}, row {number}: not valid JSON. {error.msg}: column {error.pos + 1}."
                ) from None


def _json(path: str) -> Numbered:
    with _text(path) as file:
        text = file.read()
    try:
        rows = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # `Dataset.to_json` writes JSON Lines, whatever the name
            return _json_lines(path)
        raise UserError(f"{path}: not valid JSON. {error}.") from None
    return enumerate(rows if isinstance(rows, list) else [rows], 1)


def _parquet(path: str) -> Numbered:
    import pyarrow.parquet  # slow to import

    with opened(path) as file:
        try:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches()
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except pyarrow.ArrowException as error:
            raise UserError(f"{path}: not valid Parquet. {error}") from None


def _csv(path: str) -> Numbered:
    """Every cell stays text, so that answers such as 007 and NA survive. The header is row 1."""
    csv.field_size_limit(sys.maxsize)
    with _text(path, newline="") as file:
        first = next((line for line in file if line.strip()), "")
        file.seek(0)
        reader = csv.reader(file, delimiter=max(",;\t", key=first.count), strict=True)
        header: list[str] = []
        try:
            for number, cells in enumerate(reader, 1):
                if not any(cell.strip() for cell in cells):
                    continue
                if not header:
                    header = [cell.strip() for cell in cells]
                    if repeated := [name for name in header if name and header.count(name) > 1]:
                        raise UserError(f"{path}: two columns are named {repeated[0]!r}.")
                elif len(cells) != len(header):
                    raise UserError(
                        f"{path}, row {number}: {len(cells)} cells, but the header has {len(header)}."
                    )
                else:
                    yield (
                        number,
                        {
                            name: cell.replace("\r\n", "\n")
                            for name, cell in zip(header, cells, strict=True)
                            if cell
                        },
                    )
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: not valid CSV: {error}.") from None


def _hub(source: str, split: str) -> Numbered:
    """`source` is `name`, `name:subset` or `name:subset:split`."""
    import datasets  # slow to import

    name, subset, named, *_ = [*source.split(":"), "", ""]
    try:
        splits = datasets.load_dataset(name, subset or None)
    except Exception as error:  # the hub's client has exception classes of its own
        raise UserError(
            f"data.{split}: {source} is no file, and does not load as a data set: {error}"
        ) from None
    wanted = [named] if named else ["train"] if split == "train" else ["validation", "test"]
    if not (found := [choice for choice in wanted if choice in splits]):
        raise UserError(
            f"data.{split}: {source} has the splits {', '.join(splits)}. Write {name}:{subset}:SPLIT."
        )
    # As Arrow holds them: `datasets` would decode images, whose faults would then name no row.
    tables = splits[found[0]].with_format("arrow").iter(256)
    return enumerate((row for table in tables for row in table.to_pylist()), 1)
