"""Bytes that a rank on an accelerator needs of its host's memory, item by item."""

from shardwright.planner.cost import memory
from shardwright.planner.cost.traffic import Traffic
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job

ITEMS = ("tables", "key_index", "staging", "checkpoint_copy", "data", "runtime")

_PINNED_BATCHES = 4  # this step's, two that are built ahead, and one before it is pinned


def shard_memory(job: Job, shard: Traffic) -> dict[str, int]:
    """The bytes that a shard takes on the host of the rank that holds it."""
    table = shard.table
    row_size = sum(memory.row_bytes(table, shard.width))
    return {
        "tables": memory.backing_bytes(table, shard.rows, "host"),
        "key_index": memory.index_bytes(shard) + memory.eviction_bytes(shard),
        # It is pinned, and torch rounds each pinned block up to a power of two.
        "staging": int(2 * memory.staging_bytes(job, shard)),
        "checkpoint_copy": memory.resident_rows(shard) * row_size if job.saves_a_copy else 0,
    }


def common_memory(job: Job, cluster: Cluster) -> dict[str, int]:
    """What every rank needs, wherever the tables go."""
    return {
        "checkpoint_copy": memory.dense_copy_bytes(job, cluster),
        "data": job.data_bytes + _PINNED_BATCHES * memory.batch_bytes(job, cluster),
        "runtime": memory.runtime_bytes(job, cluster),
    }
