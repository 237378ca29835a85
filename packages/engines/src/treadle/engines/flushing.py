"""Has the disk write a file while it is still being made, so that its last fsync finds little left."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_PAUSE = 0.1  # seconds


@contextlib.contextmanager
def flushing(files: Callable[[], Iterable[Path]]) -> Iterator[None]:
    """`files` may come and go. It raises the error of an fsync, which the system may report only once."""
    over = threading.Event()

    def flush() -> None:
        while not over.wait(_PAUSE):
            with contextlib.suppress(FileNotFoundError):
                for file in filter(Path.is_file, files()):
                    with file.open("rb") as stream:
                        os.fsync(stream.fileno())

    with ThreadPoolExecutor(1) as pool:
        flushed = pool.submit(flush)
        try:
            yield
        finally:
            over.set()
    flushed.result()
