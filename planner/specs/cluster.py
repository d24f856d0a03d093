"""The ranks that a job runs on."""

from dataclasses import dataclass, replace
from functools import cached_property

from shardwright.errors import ShardwrightError, counted
from shardwright.planner.specs.hardware import Hardware

_USABLE_HOST_MEMORY = 0.9  # pinned memory cannot be swapped out, so the system keeps the rest
SAFE_MARGIN = 0.05  # of a rank's memory: a plan that leaves less free is tight
ACCELERATOR_RESERVE = 0.1  # a card has no swap, and what lies outside our tensors is not measured


@dataclass(frozen=True)
class Cluster:
    """Ranks, their memory and their speeds. A host's ranks are numbered consecutively.

    With `replicas`, it describes one shard group of so many, which is what the planner fills.
    """

    memory: tuple[int, ...]  # bytes, by rank
    ranks_per_host: int
    hardware: Hardware
    disk: int = 0  # bytes that each rank may use for tables
    host_memory: int = 0  # bytes that each rank on an accelerator may use of its host's
    nccl: bool = True  # whether accelerators talk through NCCL
    replicas: int = 1
    reserve: float = 0  # the share of `memory` that a plan leaves free

    @cached_property
    def accelerated(self) -> bool:
        """Whether `memory` is that of accelerators."""
        return self.hardware.device != "cpu"

    @cached_property
    def fillable(self) -> tuple[int, ...]:
        """The bytes of each rank, without the reserve."""
        return tuple(size - int(size * self.reserve) for size in self.memory)

    @property
    def world_size(self) -> int:
        """The ranks that tables are sharded over."""
        return len(self.memory)

    @property
    def all_ranks(self) -> int:
        """Those of all replicas."""
        return self.world_size * self.replicas

    @property
    def host_ranks(self) -> int:
        """The ranks of one host, of any replica."""
        return min(self.ranks_per_host, self.all_ranks)

    @cached_property
    def local_ranks(self) -> int:
        """The ranks that one host has of one shard group."""
        return min(self.ranks_per_host, self.world_size)

    @property
    def local_replicas(self) -> int:
        """The replicas that one host has of one shard."""
        return self.host_ranks // self.local_ranks

    @cached_property
    def asynchronous(self) -> bool:
        """Whether lookups travel while a rank computes. Through shared memory they do not."""
        shares_memory = not self.accelerated and self.local_ranks == self.world_size
        return self.world_size > 1 and not shares_memory

    @property
    def uses_ddp(self) -> bool:
        """Whether the trainer sums dense gradients during backward, and not in shared memory."""
        return self.all_ranks > 1 and (self.accelerated or self.host_ranks < self.all_ranks)

    @property
    def prefetch_pays(self) -> bool:
        """Whether the trainer sends ids a step early, even if no table has a cache."""
        return self.asynchronous and not self.accelerated

    def in_replicas(self, replicas: int) -> "Cluster":
        """These ranks in so many shard groups. A place in a group has its ranks' least memory."""
        size = shard_group_size(self.world_size, replicas)
        memory = tuple(min(self.memory[position::size]) for position in range(size))
        return replace(self, memory=memory, replicas=replicas)

    def resized(self, world_size: int) -> "Cluster":
        """More or fewer ranks in a shard group, each with the memory of the smallest here."""
        per_host = self.ranks_per_host
        all_ranks = world_size * self.replicas
        if per_host >= self.all_ranks:  # one host so far, which may have room for more
            per_host = self.hardware.ranks_per_host or all_ranks
        memory = (min(self.memory),) * world_size
        return replace(self, memory=memory, ranks_per_host=min(per_host, all_ranks))


def shard_group_size(world_size: int, replicas: int) -> int:
    if replicas < 1 or world_size % replicas:
        raise ShardwrightError(
            f"{counted(world_size, 'rank')} cannot form {replicas} replicas: the number of "
            "replicas must divide the world size"
        )
    return world_size // replicas


def usable_host_memory(share: int) -> int:
    """What a rank on an accelerator may use by default, of its `share` of the host's bytes."""
    return int(share * _USABLE_HOST_MEMORY)


def shared_memory_slot_bytes(local_ranks: int) -> int:
    """The size of a shared-memory slot. A rank maps four for each other rank of its host."""
    return max(2**16, 2**21 // local_ranks // 4096 * 4096)
