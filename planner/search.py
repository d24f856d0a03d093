"""Chooses a split and ranks for every table."""

from collections import Counter
from collections.abc import Iterator, Sequence

from shardwright.planner.cluster import Cluster
from shardwright.planner.cost import common_seconds, shard_seconds
from shardwright.planner.errors import ShardwrightError
from shardwright.planner.job import Job, Kind, TableSpec
from shardwright.planner.memory import ITEMS, common_memory, shard_memory
from shardwright.planner.plan import (
    Plan,
    Range,
    RankPlan,
    ShardPlan,
    TablePlan,
    block_ranges,
    even_ranges,
)
from shardwright.planner.sizes import format_size


def make_plan(job: Job, cluster: Cluster) -> Plan:
    """Place tables, largest first, where they add least to the slowest rank."""
    used = [sum(common_memory(job, cluster.world_size).values())] * cluster.world_size
    load = [0.0] * cluster.world_size
    placed = {}
    for table in sorted(job.tables, key=lambda table: -table.rows * table.dim):
        fitting, shortfalls = [], []
        for candidate in _candidates(table, load, used, 4 if job.uniform_shards else 1):
            new_used, new_load = list(used), list(load)
            for shard in candidate.shards:
                items, seconds = _needs(job, cluster, table, candidate.sharding, shard)
                new_used[shard.rank] += sum(items.values())
                new_load[shard.rank] += seconds
            shortfalls.append(max(u - m for u, m in zip(new_used, cluster.memory, strict=True)))
            if shortfalls[-1] <= 0:
                score = (sum(new_load), max(new_load), max(new_used))
                fitting.append((score, candidate, new_used, new_load))
        if not fitting:
            raise ShardwrightError(
                f"no plan fits: with table '{table.name}' a rank is "
                f"{format_size(min(shortfalls))} short. Raise cluster.world_size or "
                "cluster.memory_per_rank."
            )
        _, placed[table.name], used, load = min(fitting, key=lambda option: option[0])
    return estimate(job, cluster, [placed[table.name] for table in job.tables])


def estimate(job: Job, cluster: Cluster, tables: Sequence[TablePlan]) -> Plan:
    """The plan that holds `tables`, with each rank's memory and time."""
    items = [Counter(common_memory(job, cluster.world_size)) for _ in cluster.memory]
    seconds = [common_seconds(job, cluster)] * cluster.world_size
    for spec, table in zip(job.tables, tables, strict=True):
        for shard in table.shards:
            needs, time = _needs(job, cluster, spec, table.sharding, shard)
            items[shard.rank].update(needs)
            seconds[shard.rank] += time
    ranks = tuple(
        RankPlan(rank, own.total(), {i: own[i] for i in ITEMS}, cluster.memory[rank], seconds[rank])
        for rank, own in enumerate(items)
    )
    return Plan(cluster.world_size, tuple(tables), ranks)


def _needs(
    job: Job, cluster: Cluster, table: TableSpec, kind: Kind, shard: ShardPlan
) -> tuple[dict[str, int], float]:
    share = 1 / cluster.world_size if kind == "replicated" else 1
    return (
        shard_memory(job, table, shard.height, shard.width, share),
        shard_seconds(job, cluster, table, kind, shard.height, shard.width),
    )


def _candidates(
    table: TableSpec, load: list[float], used: list[int], unit: int
) -> Iterator[TablePlan]:
    world_size = len(load)
    ranks = sorted(range(world_size), key=lambda rank: (load[rank], used[rank]))
    rows, columns = (0, table.rows), (0, table.dim)
    layouts: list[tuple[Kind, list[tuple[int, Range, Range]]]] = [
        *(("table_wise", [(rank, rows, columns)]) for rank in ranks),
        ("replicated", [(rank, rows, columns) for rank in range(world_size)]),
    ]
    stripes = enumerate(block_ranges(table.rows, world_size))
    layouts.append(("row_wise", [(rank, stripe, columns) for rank, stripe in stripes]))
    strips = enumerate(even_ranges(table.dim // unit, min(world_size, table.dim // unit)))
    layouts.append(
        ("column_wise", [(ranks[i], rows, (a * unit, b * unit)) for i, (a, b) in strips])
    )
    for kind, shards in layouts:
        if kind in table.kinds:
            pieces = tuple(ShardPlan(*shard) for shard in shards)
            yield TablePlan(table.name, table.rows, table.dim, kind, pieces)
