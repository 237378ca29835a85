"""Keeps each prompt's results from the moment that it ends, and knows whose the output is."""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.protocol import UserError
from treadle.trainer.folder import replacing

_ADVICE = "Set another generate.to or run.dir"
_SET_UP = """
PRAGMA locking_mode = EXCLUSIVE;  -- for as long as it is open, which also lets WAL work on a network disk
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS results (number INTEGER PRIMARY KEY, worked INTEGER, columns TEXT);
COMMIT;
"""


@contextlib.contextmanager
def open_journal(output: Path, identity: Mapping[str, Any]) -> Iterator["Journal"]:
    """It is a hidden file beside `output`. `identity` has all that the results depend on, by key."""
    path = output.with_name(f".{output.name}.journal")
    if output.exists() and not path.exists():
        raise _foreign(output)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write to {output.parent}: {error.strerror}.") from None
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            database.executescript(_SET_UP)
            yield Journal(database, path, output, identity)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise UserError(f"Another command is writing {output}. {_ADVICE}.") from None
        raise UserError(f"cannot keep the results in {path}: {error}.") from None


class Journal:
    """Results come in any order, by the number of their prompt. It holds none of them in memory."""

    def __init__(
        self, database: sqlite3.Connection, path: Path, output: Path, identity: Mapping[str, Any]
    ) -> None:
        self._database, self._output = database, output
        self.finished = self._has_output()
        if self.finished or self.worked:
            was, now = self._note("identity"), json.loads(json.dumps(identity))
            if key := next((key for key in now | was if was.get(key) != now.get(key)), None):
                raise UserError(
                    f"{key}: this is {now.get(key)!r}, but {output} was begun with {was.get(key)!r}. "
                    f"{_ADVICE}, or to start again delete {output if self.finished else path}."
                )
        else:  # so a reward that has never worked can be mended
            database.execute("DELETE FROM results")
            self._set_note("identity", identity)

    def __len__(self) -> int:
        return self._one("SELECT count(*) FROM results")

    def __contains__(self, number: int) -> bool:
        return bool(self._one("SELECT 1 FROM results WHERE number = ?", number))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = self._database.execute("SELECT columns FROM results ORDER BY number")
        return (json.loads(text) for (text,) in rows)

    @property
    def worked(self) -> bool:
        """Whether any episode has ended without a failure."""
        return bool(self._one("SELECT 1 FROM results WHERE worked LIMIT 1"))

    def add(self, number: int, columns: Mapping[str, Any], *, worked: bool) -> None:
        self._database.execute("INSERT INTO results VALUES (?, ?, ?)", (number, worked, json.dumps(columns)))

    @contextlib.contextmanager
    def finishing(self) -> Iterator[Path]:
        """Gives a place to write the output. Its digest is noted before it has its name."""
        with replacing(self._output) as draft:
            yield draft
            self._has_output()  # raises if another file has taken the name meanwhile
            self._set_note("output", _digest(draft))
            self._database.execute("PRAGMA wal_checkpoint")
        self._database.executescript("DELETE FROM results; VACUUM;")

    def _has_output(self) -> bool:
        output = self._output
        if not (output.is_symlink() or output.exists()):
            return False
        if not output.is_file() or _digest(output) != self._note("output"):
            raise _foreign(output)
        return True

    def _note(self, name: str) -> Any:
        return json.loads(self._one("SELECT value FROM notes WHERE name = ?", name) or "null")

    def _set_note(self, name: str, value: Any) -> None:
        self._database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (name, json.dumps(value)))

    def _one(self, query: str, *values: object) -> Any:
        row = self._database.execute(query, values).fetchone()
        return row and row[0]


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _foreign(output: Path) -> UserError:
    return UserError(f"{output} is there, and is not as this command wrote it. {_ADVICE}, or delete it.")
