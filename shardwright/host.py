"""What this host offers a process: memory, cores, and a folder for caches."""

import os
from pathlib import Path

import psutil


def host_memory(root: Path = Path("/")) -> int:
    """Bytes of memory on this host, or the limit of our container where that is lower."""
    limits = [psutil.virtual_memory().total]
    membership = root / "proc/self/cgroup"
    lines = membership.read_text().splitlines() if membership.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers == "":
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        folder = Path(group.lstrip("/"))
        for level in (folder, *folder.parents):
            limit_file = mount / level / name
            text = limit_file.read_text().strip() if limit_file.exists() else ""
            if text.isdigit():
                limits.append(int(text))
    return min(limits)


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "shardwright"


def own_cores() -> int:
    """This rank's number of cores: an equal share among the ranks of this host."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
