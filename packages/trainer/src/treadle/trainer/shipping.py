"""Takes the user's code to nodes that do not have it."""

import copy
import dataclasses
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from treadle.protocol import UserError

V = TypeVar("V")

_LARGEST_OTHER_FILE = 2**20
_MOST_BYTES, _MOST_FILES = 2**27, 20_000

_moved: dict[str, str] = {}  # in this process: the copy of each file that is not in its place


@dataclass(frozen=True)
class Source:
    """A file of the user's code, and the folder from which it imports."""

    file: Path
    folder: Path
    digest: bytes

    def use_in_place(self) -> bool:
        """Whether this machine has the same file at the same path, as on a shared disk."""
        found = self.file.is_file() and _digest(self.file) == self.digest
        if found:
            sys.path.append(str(self.folder))
        return found

    def pack(self) -> dict[str, bytes]:
        """The Python files and small other files in and below the folder, but for hidden ones and outputs."""
        files, size = {}, 0
        for parent, folders, names in os.walk(self.folder):
            if parent != str(self.folder) and {"pyvenv.cfg", "run.lock"} & {*names}:
                folders.clear()
                continue
            folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
            for path in (Path(parent, name) for name in names if not name.startswith(".")):
                if path.is_file() and (path.suffix == ".py" or path.stat().st_size <= _LARGEST_OTHER_FILE):
                    files[str(path.relative_to(self.folder))] = content = path.read_bytes()
                    size += len(content)
                if size > _MOST_BYTES or len(files) > _MOST_FILES:
                    raise UserError(
                        f"{self.file} is not on every node, and its folder is too large to send (over "
                        f"{_MOST_BYTES >> 20} MiB or {_MOST_FILES:,} files). Move it to a folder of its own."
                    )
        return files

    def use_copy(self, files: dict[str, bytes], parent: Path) -> None:
        folder = parent / hashlib.sha256(bytes(self.folder)).hexdigest()[:16]
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        sys.path.append(str(folder))
        _moved[str(self.file)] = str(folder / self.file.relative_to(self.folder))


def sources_of(config: Any) -> list[Source]:
    """Of each function that the config names or holds, unless it is installed."""
    places = dict(place for function in _functions(config) if (place := _place(function)))
    return [Source(file, folder, _digest(file)) for file, folder in places.items()]


def relocated(value: V) -> V:
    """`value`, in which each `file.py:name` names the file that this machine has."""
    result: Any = value
    if isinstance(value, str):
        file, colon, name = value.rpartition(":")
        result = _moved.get(file, file) + colon + name
    elif type(value) in (tuple, list):
        result = type(result)(map(relocated, result))
    elif type(value) is dict:
        result = {relocated(key): relocated(item) for key, item in result.items()}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)  # a new one would be checked again
        for field in dataclasses.fields(value):
            object.__setattr__(result, field.name, relocated(getattr(value, field.name)))
    return result


def _functions(value: Any) -> Iterator[str]:
    if callable(value):
        yield f"{getattr(value, '__module__', None) or type(value).__module__}:_"
    elif isinstance(value, str) and re.fullmatch(r"(.+\.py|[\w.]+):\w+", value):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from _functions([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, dict | list | tuple):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _functions(item)


def _place(function: str) -> tuple[Path, Path] | None:
    source = function.rpartition(":")[0]
    if source.endswith(".py"):
        return (Path(source), Path(source).parent) if Path(source).is_file() else None
    if source == "__main__":  # its functions travel by value, but not the modules beside it that they use
        script = getattr(sys.modules[source], "__file__", None)
        return _place(f"{script}:_") if script else None
    for folder in (Path(entry).absolute() for entry in [*sys.path, "."]):
        base = folder.joinpath(*source.split("."))
        for file in (base.with_suffix(".py"), base / "__init__.py"):
            if file.is_file():
                installed = source.startswith("treadle.") or str(file).startswith(
                    (sys.prefix, sys.base_prefix)
                )
                return None if installed else (file, folder)
    return None


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()
