"""Which tables go to disk when memory is short, and how many rows of each stay cached."""

import math
from collections.abc import Callable
from dataclasses import replace

from shardwright.planner.cost.hit_rates import popularity
from shardwright.planner.cost.memory import SLOT_BYTES, row_bytes
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job, TableSpec

_FILLED = 0.95  # of the memory: caches take what is left, and the estimate of the rest may be off
_PRICES = -70.0, 10.0  # the range of log2(lookups a sample that a byte of cache must catch)


def spilled(job: Job, cluster: Cluster, fits: Callable[[Job, Cluster], bool]) -> Job | None:
    """The job with the caches that catch the most lookups and still fit, if any do.

    A row is worth caching if its lookups for each byte reach a price, which is the same for all
    tables. A table whose cache would be as large as itself stays in memory.
    """
    low, high = _PRICES
    if not fits(_at_price(job, high), cluster):
        return None
    roomy = replace(cluster, memory=fillable_memory(cluster))
    for _ in range(16):
        middle = (low + high) / 2
        if fits(_at_price(job, middle), roomy):
            high = middle
        else:
            low = middle
    return _at_price(job, high)


def fillable_memory(cluster: Cluster) -> tuple[int, ...]:
    """The bytes of each rank that a plan with caches should keep within."""
    return tuple(int(size * _FILLED) for size in cluster.memory)


def least_cache(job: Job, table: TableSpec) -> int:
    """A step's rows must be in memory together. Bags may be longer than their mean."""
    return math.ceil(1.25 * job.batch_size * table.pooling) + 64


def _at_price(job: Job, log_price: float) -> Job:
    return replace(job, tables=tuple(_with_cache(job, table, 2**log_price) for table in job.tables))


def _with_cache(job: Job, table: TableSpec, price: float) -> TableSpec:
    if table.cache_rows is not None or table.obstacle_to_remapping():
        return table
    row_size = sum(row_bytes(table, table.dim))
    cached_row_size = row_size + SLOT_BYTES
    chance = price * cached_row_size / max(table.pooling, 1e-9)
    rows = max(least_cache(job, table), int(popularity(table.rows, table.skew).rows_above(chance)))
    if rows * cached_row_size >= table.rows * row_size:
        return table
    return replace(table, cache_rows=rows)
