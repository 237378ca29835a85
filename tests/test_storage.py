"""Data and checkpoints outside run.dir, on a full disk, and as a release wrote them."""

import gc
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

import fsspec
import psutil
import pyarrow.json
import pyarrow.parquet
import pytest
import tiny_models
import torch
from torch.distributed.checkpoint import FileSystemWriter

from treadle.protocol import UserError
from treadle.trainer.shelf import Shelf

ROOT = Path(__file__).parent.parent
WEED = os.environ.get("SEAWEEDFS") or shutil.which("weed")


def weights(folder):
    return tiny_models.plain(f"{folder}/model").state_dict()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A bucket of a real S3-compatible server, which takes only our key."""
    if not WEED:
        pytest.skip("needs SeaweedFS: set SEAWEEDFS to its program, weed")
    folder = tmp_path_factory.mktemp("s3")
    flags = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in flags]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    command = [WEED, "server", "-s3", "-ip=127.0.0.1", f"-dir={folder}", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=16", "-master.peers=none", "-s3.port.iceberg=0", "-volume.max=40"]
    command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        settings = {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "EC2_METADATA_DISABLED": "true"}
        for name, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}"}).items():
            patch.setenv(f"AWS_{name}", value)
        with subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server:
            try:
                for _ in range(600):
                    with socket.socket() as probe:
                        if probe.connect_ex(("127.0.0.1", ports[0])) == 0:
                            break
                    time.sleep(0.1)
                fsspec.filesystem("s3").mkdir("bucket")
                yield "s3://bucket"
            finally:
                server.kill()


@pytest.fixture(params=["s3", "folder"])
def elsewhere(request, tmp_path):
    if request.param == "s3":
        return f"{request.getfixturevalue('s3')}/{tmp_path.name}"
    (tmp_path / "elsewhere").mkdir()
    return str(tmp_path / "elsewhere")


def names(place):
    files, path = fsspec.url_to_fs(place)
    files.invalidate_cache()
    return sorted({name.removeprefix(f"{path}/").partition("/")[0] for name in files.find(path)})


def test_a_run_with_its_data_and_checkpoints_elsewhere_resumes_bit_for_bit(train, elsewhere):
    with fsspec.open(f"{elsewhere}/train.parquet", "wb") as file:
        pyarrow.parquet.write_table(pyarrow.json.read_json("train.jsonl"), file)
    with fsspec.open(f"{elsewhere}/val.csv", "wb") as file:
        file.write("\ufeffprompt;answer\r\n1+1=;2\r\n".encode())
    options = [f"data.train={elsewhere}/train.parquet", f"data.val={elsewhere}/val.csv", "run.save_every=1"]
    options += [f"run.checkpoints={elsewhere}/saved", "algorithm.advantage=gae"]
    train(*options)
    if "://" in elsewhere:  # what a kill leaves of a save
        with fsspec.open(f"{elsewhere}/saved/step_000004/actor/__0_0.distcp", "wb") as file:
            file.write(b"half")
    shutil.rmtree("run")  # as when the controller's disk is not kept
    assert [line["step"] for line in train(*options, "run.steps=6")] == [4, 5, 6]
    assert names(f"{elsewhere}/saved") == ["run_dir.txt", "step_000005", "step_000006"]
    assert not Path("run/checkpoints").exists()
    train("run.steps=6", "run.dir=unbroken", "algorithm.advantage=gae")
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)

    train(f"run.start_from={elsewhere}/saved/step_000006/", "run.dir=next", "run.steps=1", "actor.lr=0")
    torch.testing.assert_close(weights("next"), weights("run"), rtol=0, atol=0)
    with pytest.raises(UserError, match=r"run.checkpoints: .* belongs to the run in .*/run"):
        train(*options, "run.dir=other")


def test_two_ranks_on_ray_write_to_s3_and_one_process_goes_on(train, task, s3):
    options = [f"run.checkpoints={s3}/ray", "run.save_every=1", "actor.lr=1e-3"]
    command = [sys.executable, ROOT / "apps/ppo.py", *task, *options, "cluster.kind=ray", "cluster.workers=2"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)
    assert names(f"{s3}/ray/step_000003/actor") == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    exported = weights("run")
    train(*options, "run.steps=4", "actor.lr=0")
    torch.testing.assert_close(weights("run"), exported, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train={}/none.jsonl", "data.train: cannot read s3://bucket/none.jsonl"),
        ("data.train={}/none", "the name must end in one of"),
        ("run.dir={}/run", "run.dir: this is a folder. run.checkpoints takes a URL"),
        ("run.checkpoints=nothing://bucket", "run.checkpoints: cannot use nothing://bucket"),
        ("run.start_from={}/none", "run.start_from: s3://bucket/none is no checkpoint"),
    ],
)
def test_a_bad_url_is_named(train, s3, override, message):
    with pytest.raises(UserError, match=message):
        train(override.format(s3))


def test_training_goes_on_while_a_checkpoint_is_written(train, monkeypatch):
    real, released = FileSystemWriter.write_data, threading.Event()

    def write_after_the_next_step(*arguments):
        for _ in range(6000):
            if Path("run/samples/train_000003.jsonl").exists():
                released.set()
                break
            time.sleep(0.01)
        return real(*arguments)

    monkeypatch.setattr(FileSystemWriter, "write_data", write_after_the_next_step)
    train("run.save_every=2")
    assert released.is_set()
    train("run.dir=short", "run.steps=2")
    train("run.dir=copy", "run.start_from=run/checkpoints/step_000002", "run.steps=1", "actor.lr=0")
    torch.testing.assert_close(weights("copy"), weights("short"), rtol=0, atol=0)


def test_a_full_disk_is_explained_and_leaves_the_last_checkpoint_good(train, task):
    """The disk holds one checkpoint and a half."""
    train("run.dir=unbroken", "run.keep_checkpoints=1")
    size = sum(file.stat().st_size for file in Path("unbroken/checkpoints").rglob("*")) * 3 // 2
    Path("disk").mkdir()
    script = f'mount -t tmpfs -o size={size} none disk && "$@"; echo status $?; cp -r disk/run run'
    command = [sys.executable, ROOT / "apps/ppo.py", *task, "run.dir=disk/run", "run.save_every=1"]
    ended = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "-", *command, "run.samples_per_step=0"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "status 2" in ended.stdout
    assert "step_000002, on a disk with 0 MiB free. What was saved before is intact." in ended.stderr
    assert "Traceback" not in ended.stderr
    assert names("run/checkpoints") == ["step_000001"]
    train()
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)


def test_a_run_of_format_1_opens_whole(train):
    """The archive has two steps of this task, as the first release wrote them. It is never made again."""
    with tarfile.open(ROOT / "tests/released/format_1.tar.xz") as archive:
        archive.extractall(filter="data")
    stored = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    options = ["algorithm.advantage=gae", "actor.lr=1e-3", "run.steps=4"]
    lines = train(*options)
    assert lines[:2] == stored
    train(*options, "run.dir=unbroken")
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=1e-4)


def test_steps_with_validation_and_saves_leave_nothing_behind(train, monkeypatch, request):
    logging.disable()  # pytest keeps every record
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    counts, real = [], Shelf.begin

    def count(self, step):
        """The save before has ended by now."""
        if step in (100, 300):
            gc.collect()
            # The progress bar keeps its last 1,000 samples.
            objects = sum(type(found).__name__ != "ProgressSample" for found in gc.get_objects())
            counts.append((objects, psutil.Process().memory_info().rss, psutil.Process().num_fds()))
        return real(self, step)

    monkeypatch.setattr(Shelf, "begin", count)
    options = ["data.val=val.jsonl", "run.eval_every=5", "run.save_every=20", "run.prompts_per_step=1"]
    train(*options, "run.steps=300", "rollout.max_tokens=2", "rollout.n=2", "reward.workers=1")
    objects, memory, descriptors = (after - before for before, after in zip(*counts, strict=True))
    assert objects < 50
    assert memory < 2**23
    assert descriptors <= 0
