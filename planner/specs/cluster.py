"""The ranks that a job runs on."""

from dataclasses import dataclass, replace
from functools import cached_property

from shardwright.planner.specs.hardware import Hardware

_USABLE_HOST_MEMORY = 0.9  # pinned memory cannot be swapped out, so the system keeps the rest


@dataclass(frozen=True)
class Cluster:
    """Ranks, their memory and their speeds. A host's ranks are numbered consecutively."""

    memory: tuple[int, ...]  # bytes, by rank
    ranks_per_host: int
    hardware: Hardware
    disk: int = 0  # bytes that each rank may use for tables
    host_memory: int = 0  # bytes that each rank on an accelerator may use of its host's
    nccl: bool = True  # whether accelerators talk through NCCL

    @cached_property
    def accelerated(self) -> bool:
        """Whether `memory` is that of accelerators."""
        return self.hardware.device != "cpu"

    @property
    def world_size(self) -> int:
        return len(self.memory)

    @cached_property
    def local_ranks(self) -> int:
        """The ranks of one host."""
        return min(self.ranks_per_host, self.world_size)

    @cached_property
    def asynchronous(self) -> bool:
        """Whether messages travel while a rank computes. Through shared memory they do not."""
        shares_memory = not self.accelerated and self.local_ranks == self.world_size
        return self.world_size > 1 and not shares_memory

    @property
    def prefetch_pays(self) -> bool:
        """Whether the trainer sends ids a step early, even if no table has a cache."""
        return self.asynchronous and not self.accelerated

    def resized(self, world_size: int) -> "Cluster":
        """More or fewer ranks, each with the memory of the smallest here."""
        per_host = self.ranks_per_host
        if per_host >= self.world_size:  # one host so far, which may have room for more
            per_host = self.hardware.ranks_per_host or world_size
        memory = (min(self.memory),) * world_size
        return replace(self, memory=memory, ranks_per_host=min(per_host, world_size))


def usable_host_memory(share: int) -> int:
    """What a rank on an accelerator may use by default, of its `share` of the host's bytes."""
    return int(share * _USABLE_HOST_MEMORY)


def shared_memory_slot_bytes(local_ranks: int) -> int:
    """The size of a shared-memory slot. A rank maps four for each other rank of its host."""
    return max(2**16, 2**21 // local_ranks // 4096 * 4096)
