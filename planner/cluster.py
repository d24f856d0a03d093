"""The ranks that a job runs on."""

from dataclasses import dataclass, field
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Hardware:
    """Speeds of one rank. The defaults describe one CPU core under gloo."""

    flops: float = 60e9
    lookup_seconds: float = 60e-9  # an id, looked up and updated, whatever its width
    memory_bandwidth: float = 4e9
    call_seconds: float = 150e-6  # a shard whose update is made of separate torch calls
    link_bandwidth: float = 1e9
    link_latency: float = 250e-6


@dataclass(frozen=True)
class Cluster:
    """Ranks and their memory."""

    memory: tuple[int, ...]  # bytes, by rank
    device: str = "cpu"
    hardware: Hardware = field(default_factory=Hardware)

    @property
    def world_size(self) -> int:
        return len(self.memory)


def host_memory(root: Path = Path("/")) -> int:
    """Bytes of memory on this host, or the limit of our container where that is lower."""
    limits = [psutil.virtual_memory().total]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers == "":
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        folder = Path(group.lstrip("/"))
        for limit in (mount / level / name for level in (folder, *folder.parents)):
            if limit.exists() and (text := limit.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)


def mailbox_bytes(world_size: int) -> int:
    """Of one slot in shared memory. A rank of a one-host job maps four for each other rank."""
    return max(2**16, 2**21 // world_size // 4096 * 4096)
