"""Which tables leave a rank's memory when it is short, where they go, and what stays cached."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardwright.planner.cost import host_memory
from shardwright.planner.cost.hit_rates import hit_rate, popularity
from shardwright.planner.cost.memory import SLOT_BYTES, row_bytes, table_bytes
from shardwright.planner.cost.traffic import traffic
from shardwright.planner.specs.cluster import SAFE_MARGIN, Cluster
from shardwright.planner.specs.job import Job, TableSpec, Tier

Fits = Callable[[Job, Cluster], bool]

_PRICES = -70.0, 10.0  # the range of log2(lookups a sample that a byte of cache must catch)


def spilled(job: Job, cluster: Cluster, fits: Fits) -> Job | None:
    """The job with the caches that catch the most lookups and still fit, if any do.

    A row is worth caching if its lookups for each byte reach a price, which is the same for all
    tables. A table whose cache would be as large as itself stays in memory.
    """
    low, high = _PRICES
    if not fits(with_least_caches(job, cluster), cluster):
        return None
    roomy = with_room_to_spare(cluster)
    for _ in range(16):
        middle = (low + high) / 2
        if fits(_at_price(job, cluster, middle), roomy):
            high = middle
        else:
            low = middle
    return _at_price(job, cluster, high)


def with_least_caches(job: Job, cluster: Cluster) -> Job:
    """The job with every table spilled that can be, behind a cache of one step's rows."""
    return _at_price(job, cluster, _PRICES[1])


def holding_most(job: Job, cluster: Cluster, fits: Fits) -> Job:
    """The job with its busiest tables held to the device, as many as leave the others room.

    Busy means many lookups for each byte. Fewer tables then pay for a cache, and the host needs
    less memory.
    """
    free = [table for table in job.tables if _may_spill(table) and table.backing is None]
    free.sort(key=lambda table: table.pooling / table_bytes(table))

    def spilling(count: int) -> Job:
        held = {table.name for table in free[count:]}
        tables = (replace(t, backing="device") if t.name in held else t for t in job.tables)
        return replace(job, tables=tuple(tables))

    roomy = with_room_to_spare(cluster)

    def enough(count: int) -> bool:
        return fits(with_least_caches(spilling(count), cluster), roomy)

    return spilling(bisect_left(range(len(free)), True, key=enough))


def with_room_to_spare(cluster: Cluster) -> Cluster:
    """With a reserve, since caches take what is left and the estimate of the rest may be off."""
    return replace(cluster, reserve=max(cluster.reserve, SAFE_MARGIN))


def _least_cache(job: Job, table: TableSpec) -> int:
    """A step's rows must be in memory together. Bags may be longer than their mean."""
    return math.ceil(1.25 * job.batch_size * table.pooling) + 64


def _may_spill(table: TableSpec) -> bool:
    """Whether the planner is to say if the table has a cache, or how large."""
    undecided = table.cache_rows is None and table.backing != "device"
    return undecided and not table.obstacle_to_remapping()


def _at_price(job: Job, cluster: Cluster, log_price: float) -> Job:
    """The job with caches sized at this price, and a tier behind each."""
    spills = cluster.accelerated or cluster.disk > 0
    tables = [
        _with_cache(job, table, 2**log_price) if spills or table.backing else table
        for table in job.tables
    ]
    unplaced = [new for old, new in zip(job.tables, tables, strict=True) if new.tier != old.tier]
    on_host = _for_the_host(replace(job, tables=tuple(tables)), cluster, unplaced)
    tiers: dict[str, Tier] = {t.name: "host" if t.name in on_host else "disk" for t in unplaced}
    placed = (replace(t, backing=tiers[t.name]) if t.name in tiers else t for t in tables)
    return replace(job, tables=tuple(placed))


def _with_cache(job: Job, table: TableSpec, price: float) -> TableSpec:
    if not _may_spill(table):
        return table
    row_size = sum(row_bytes(table, table.dim))
    cached_row_size = row_size + SLOT_BYTES
    chance = price * cached_row_size / max(table.pooling, 1e-9)
    rows = max(_least_cache(job, table), int(popularity(table.rows, table.skew).rows_above(chance)))
    if table.backing is None and rows * cached_row_size >= table.rows * row_size:
        return table
    return replace(table, cache_rows=rows)


def _for_the_host(job: Job, cluster: Cluster, unplaced: Sequence[TableSpec]) -> set[str]:
    """Those cached tables whose rows the hosts have room for, by their misses for each byte."""
    if not cluster.accelerated:
        return set()
    if not cluster.disk:
        return {table.name for table in unplaced}
    # The bytes left on each rank's host, with every table in even stripes on the ranks open to it.
    room = cluster.host_memory - sum(host_memory.common_memory(job, cluster).values())
    free = [room] * cluster.world_size
    for table in job.tables:
        if table.remapped or job.saves_a_copy:
            size = _stripe_bytes(job, cluster, table)
            for rank in _stripe_ranks(cluster, table):
                free[rank] -= size
    chosen = set()
    for table in sorted(unplaced, key=lambda t: -t.pooling * (1 - hit_rate(t)) / table_bytes(t)):
        size = _stripe_bytes(job, cluster, replace(table, backing="host"))
        size -= _stripe_bytes(job, cluster, table)
        ranks = _stripe_ranks(cluster, table)
        if all(size <= free[rank] for rank in ranks):
            chosen.add(table.name)
            for rank in ranks:
                free[rank] -= size
    return chosen


def _stripe_ranks(cluster: Cluster, table: TableSpec) -> Sequence[int]:
    return table.ranks or range(cluster.world_size)


def _stripe_bytes(job: Job, cluster: Cluster, table: TableSpec) -> int:
    """The host memory of one even stripe. A table that must stay whole may come to any rank."""
    stripes = 1
    if "row_wise" in table.kinds and not table.group:
        stripes = len(_stripe_ranks(cluster, table))
    height = -(-table.rows // stripes)
    shard = traffic(job, cluster.world_size, table, height, table.dim, parts=1)
    return sum(host_memory.shard_memory(job, shard).values())
