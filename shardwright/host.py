"""What this host offers a process: memory, cores, and a folder for caches."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def host_memory(root: Path = Path("/")) -> int:
    """Bytes of memory on this host, or the limit of our container where that is lower."""
    limits = [psutil.virtual_memory().total]
    for group in _control_groups(root, "memory"):
        for limit in _words(group / "memory.max") or _words(group / "memory.limit_in_bytes"):
            if limit.isdigit():
                limits.append(int(limit))
    return min(limits)


def host_cores(root: Path = Path("/")) -> int:
    """The cores that we may run on, or the whole cores of our container's quota if fewer.

    Threads beyond the quota use it up early in each period, and then all are paused together.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _control_groups(root, "cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():  # no quota is written as max, or as -1
                limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def own_cores() -> int:
    """This rank's number of cores: an equal share among the ranks of this host."""
    return max(1, host_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "shardwright"


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups, of version 1 or 2, and of all groups above them."""
    membership = root / "proc/self/cgroup"
    lines = membership.read_text().splitlines() if membership.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers == "":
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        folder = Path(group.lstrip("/"))
        for level in (folder, *folder.parents):
            yield mount / level


def _words(path: Path) -> list[str]:
    """The words in a cgroup's file. A file that is absent or closed to us has none."""
    try:
        return path.read_text().split()
    except OSError:
        return []
