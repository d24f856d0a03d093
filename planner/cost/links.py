"""Seconds that messages take between the ranks of a group."""

from shardwright.planner.cost.parts import StepTime
from shardwright.planner.specs.cluster import Cluster


class Links:
    """Those of `ranks` ranks, of which a host has `local_ranks`."""

    def __init__(self, cluster: Cluster, ranks: int, local_ranks: int) -> None:
        hardware = cluster.hardware
        self.ranks = ranks
        self.one_host = local_ranks == ranks
        self.latency = hardware.host_latency if self.one_host else hardware.network_latency
        self._hardware = hardware
        # Seconds for a byte of an all-to-all. All ranks of a host share its network link.
        peers = max(ranks - 1, 1)
        self._inside = (local_ranks - 1) / peers / hardware.host_bandwidth
        remote_share = (ranks - local_ranks) / peers
        self._between = remote_share * cluster.host_ranks / hardware.network_bandwidth

    def all_to_all(self, size: float, waits: float = 0) -> StepTime:
        """To send `size` bytes in all, and to wait for so many messages."""
        inside = size * self._inside
        between = size * self._between
        if self.one_host:
            inside += waits * self.latency
        else:
            between += waits * self.latency
        return StepTime(exchange_in_hosts=inside, exchange_between_hosts=between)

    def all_reduce(self, size: float) -> StepTime:
        """It crosses each host's network link about twice."""
        sent = 2 * size * (1 - 1 / self.ranks)
        return StepTime(
            exchange_in_hosts=sent / self._hardware.host_bandwidth,
            exchange_between_hosts=0 if self.one_host else sent / self._hardware.network_bandwidth,
        )


def shard_group_links(cluster: Cluster) -> Links:
    return Links(cluster, cluster.world_size, cluster.local_ranks)


def replica_links(cluster: Cluster) -> Links:
    """Between the ranks that hold the same shards."""
    return Links(cluster, cluster.replicas, cluster.local_replicas)


def all_links(cluster: Cluster) -> Links:
    return Links(cluster, cluster.all_ranks, cluster.host_ranks)
