"""A container's CPU quota, and standard output that takes no more."""

import os
import subprocess

import pytest

from shardwright import host
from shardwright.trainer.runtime import devices
from tests.support.commands import BIN


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/pod/ours", {"pod/cpu.max": "650000 100000", "pod/ours/cpu.max": "max 100000"}, 6),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("1:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_the_cpu_quota(membership, files, cores, tmp_path, monkeypatch):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    host_cores = host.host_cores
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(host, "host_cores", lambda: host_cores(tmp_path))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as torchrun sets it
    assert host.host_cores() == cores
    assert devices._threads() == max(1, cores // 2)


def test_output_to_a_full_disk_gives_one_line():
    with open("/dev/full", "w") as full:
        command = [BIN / "shardwright", "--help"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1 and "No space left on device" in done.stderr
