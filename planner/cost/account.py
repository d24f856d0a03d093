"""Which account a rank's own memory is kept in: that of a CPU process, or of an accelerator."""

from collections import Counter
from typing import Protocol

from shardwright.planner.cost import device_memory, memory
from shardwright.planner.cost.traffic import Traffic
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job


class Account(Protocol):
    """Sizes come as named parts. A rank's peak is at most their sum, on which the search relies."""

    REUSED: tuple[str, ...]  # parts of which only the largest of a rank's shards counts

    def common_memory(self, job: Job, cluster: Cluster) -> dict[str, int]:
        """What every rank needs, wherever the tables go."""

    def shard_memory(self, job: Job, cluster: Cluster, shard: Traffic) -> dict[str, int]:
        """What a shard takes on the rank that holds it."""

    def source_memory(self, job: Job, cluster: Cluster, shard: Traffic) -> int:
        """What a shard adds to every rank."""

    def items(self, parts: Counter[str], source_bytes: int) -> dict[str, int]:
        """The items of a rank's peak, from the totals of the three above."""


def account_of(cluster: Cluster) -> Account:
    if cluster.accelerated:
        return device_memory
    return memory
