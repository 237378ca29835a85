"""Files by path or by fsspec URL."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import fsspec

from treadle.protocol import UserError


def is_url(place: str | Path) -> bool:
    return bool(re.match(r"\w[\w+.:-]+://", str(place)))


@contextlib.contextmanager
def reaching(place: str) -> Iterator[tuple[Any, str]]:
    """Its file system and its path there. Whatever fails inside is an `OSError`."""
    if not is_url(place):
        yield fsspec.filesystem("file", auto_mkdir=True), place
        return
    try:
        yield fsspec.url_to_fs(place, use_listings_cache=False)
    except (OSError, UserError, UnicodeError):
        raise
    except Exception as error:  # each store's client has classes of its own
        raise OSError(f"{type(error).__name__}: {error}") from error


@contextlib.contextmanager
def opened(place: str) -> Iterator[IO[bytes]]:
    with reaching(place) as (files, path), files.open(path, "rb") as file:
        yield file


def read(place: str) -> bytes:
    with opened(place) as file:
        return file.read()


def write(place: str, content: bytes) -> None:
    with reaching(place) as (files, path):
        files.makedirs(path.rpartition("/")[0], exist_ok=True)
        files.pipe_file(path, content)


def exists(place: str) -> bool:
    with reaching(place) as (files, path):
        return bool(files.exists(path))


def names_in(place: str) -> list[str]:
    with reaching(place) as (files, path):
        found = files.ls(path, detail=False) if files.exists(path) else []
    return [name.rstrip("/").rpartition("/")[2] for name in found]


def delete(place: str) -> None:
    if not is_url(place) and Path(place).is_dir():
        shutil.rmtree(place)
    elif not is_url(place):
        Path(place).unlink(missing_ok=True)
    elif exists(place):
        with reaching(place) as (files, path):
            files.rm(path, recursive=True)


def upload(folder: Path, place: str) -> None:
    """The files directly in `folder`."""
    with reaching(place) as (files, path):
        for file in folder.iterdir():
            files.makedirs(path, exist_ok=True)
            files.put_file(str(file), f"{path}/{file.name}")


def download(place: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with reaching(place) as (files, path):
        for name in names_in(place):
            files.get_file(f"{path}/{name}", str(folder / name))
