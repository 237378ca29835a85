import errno
import os
import threading

import pytest

from treadle.engines.flushing import flushing


def test_a_file_is_synced_while_it_is_written_and_a_failure_is_not_lost(tmp_path, monkeypatch):
    tried = threading.Event()

    def fail(_):
        tried.set()
        raise OSError(errno.EIO, "the disk has failed")

    def write():
        with flushing(tmp_path.iterdir):
            (tmp_path / "file").write_bytes(b"some")
            assert tried.wait(60)

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="the disk has failed"):
        write()
