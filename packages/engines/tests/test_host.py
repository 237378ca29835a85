import os

import psutil
import pytest
import torch

from treadle.engines import models
from treadle.engines.models import host

MB = 2**20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_sharers", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    return write


def test_the_tightest_cgroup_v2_limit_above_the_process_holds(cgroups):
    files = {
        "job/step/memory.max": "max",
        "job/step/cpu.max": "max 100000",
        "job/memory.max": 100 * MB,
        "job/memory.current": 70 * MB,
        "job/memory.stat": f"anon {50 * MB}\nactive_file {5 * MB}\ninactive_file {15 * MB}",
        "job/cpu.max": "250000 100000",
    }
    cgroups("0::/job/step", files)
    assert (models.free_memory(torch.device("cpu")), models.usable_cpus()) == (50 * MB, 3)
    models.share_host(2)
    assert models.free_memory(torch.device("cpu")) == 25 * MB


def test_a_container_finds_its_cgroup_v1_limits_at_the_top(cgroups):
    files = {
        "memory/memory.limit_in_bytes": 100 * MB,
        "memory/memory.usage_in_bytes": 70 * MB,
        "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {10 * MB}",
        "cpu/cpu.cfs_quota_us": 50000,
        "cpu/cpu.cfs_period_us": 100000,
    }
    cgroups("4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/", files)
    assert (models.free_memory(torch.device("cpu")), models.usable_cpus()) == (40 * MB, 1)


def test_without_limits_the_host_and_the_affinity_count(cgroups):
    cgroups("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    assert models.usable_cpus() == 64
    assert 100 * MB < models.free_memory(torch.device("cpu")) <= psutil.virtual_memory().total
