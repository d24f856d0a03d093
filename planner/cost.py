"""Seconds that a step takes on a rank."""

from shardwright.planner.cluster import Cluster
from shardwright.planner.job import Job, Kind, TableSpec


def shard_seconds(
    job: Job, cluster: Cluster, table: TableSpec, kind: Kind, rows: int, width: int
) -> float:
    """Lookup, exchange and update of `rows` x `width` of a table."""
    speed, world_size = cluster.hardware, cluster.world_size
    samples = job.batch_size / (world_size if kind == "replicated" else 1)
    ids = samples * table.pooling * rows / table.rows
    vectors = samples * table.features if table.pooled else ids
    seconds = ids * (speed.lookup_seconds + 3 * 4 * width / speed.memory_bandwidth)
    if kind == "replicated":
        sent = 2 * 4 * width * min(rows, ids * world_size)
    else:
        sent = 8 * (ids + vectors) + 2 * job.wire_bytes * vectors * width
    seconds += 6 * samples * table.projected * rows * width / speed.flops
    if kind != "replicated":
        sent += 8 * samples * table.projected * rows
    if kind != "table_wise":
        seconds += speed.call_seconds * (3 if kind == "replicated" else 1)
    return seconds + sent * (1 - 1 / world_size) / speed.link_bandwidth


def common_seconds(job: Job, cluster: Cluster) -> float:
    """The dense model and its all-reduce, which every rank pays alike."""
    speed, world_size = cluster.hardware, cluster.world_size
    compute = job.batch_size / world_size * job.dense.flops / speed.flops
    return compute + 8 * job.dense.parameters * (1 - 1 / world_size) / speed.link_bandwidth
