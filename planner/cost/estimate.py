"""Each rank's memory, time and traffic under a given placement."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from shardwright.planner.cost import memory
from shardwright.planner.cost.hit_rates import hit_rate
from shardwright.planner.cost.step_time import CostModel
from shardwright.planner.cost.traffic import traffic
from shardwright.planner.plan import Plan, RankPlan, TablePlan
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job, TableSpec


def estimate(job: Job, cluster: Cluster, costs: CostModel, tables: Sequence[TablePlan]) -> Plan:
    """The plan that holds `tables`, which are in the order of the job's."""
    size = cluster.world_size
    common, common_seconds = Counter(memory.common_memory(job, cluster)), costs.base_seconds()
    held, seconds = [[0] * (len(memory.ShardMemory._fields) - 1) for _ in range(size)], [0.0] * size
    scratch, disk = [0] * size, [0] * size
    served = [0.0] * size  # bytes of results that a rank returns for each sample

    @functools.cache
    def price(
        spec: TableSpec, rows: int, width: int, replicated: bool, one_host: bool
    ) -> tuple[memory.ShardMemory, float, int, float, float]:
        shard = traffic(job, size, spec, rows, width, replicated)
        vectors = spec.features if spec.pooled else spec.pooling * rows / spec.rows
        return (
            memory.shard_memory(job, size, shard),
            costs.owner_seconds(shard, one_host=one_host),
            memory.source_memory(job, size, shard),
            costs.source_seconds(shard),
            0 if replicated else vectors * width * job.wire_bytes,
        )

    for spec, table in zip(job.tables, tables, strict=True):
        replicated = table.sharding == "replicated"
        shards = table.shards if replicated else [s for stripe in table.stripes() for s in stripe]
        one_host = len({shard.rank // cluster.ranks_per_host for shard in shards}) == 1
        shapes: dict[tuple[int, int], list[int]] = {}
        for shard in shards:
            shapes.setdefault((shard.height, shard.width), []).append(shard.rank)
        for shape, owners in shapes.items():
            items, own_seconds, buffers, source_seconds, returned = price(
                spec, *shape, replicated, one_host
            )
            common["exchange_buffers"] += len(owners) * buffers
            common_seconds += len(owners) * source_seconds
            for rank in owners:
                held[rank] = [
                    total + more for total, more in zip(held[rank], items[:-1], strict=True)
                ]
                scratch[rank] = max(scratch[rank], items.scratch)
                disk[rank] += memory.disk_bytes(spec, shape[0])
                seconds[rank] += own_seconds
                served[rank] += returned
    ranks, all_served = [], sum(served)
    for rank in range(size):
        own = common + Counter(dict(zip(memory.ShardMemory._fields, held[rank], strict=False)))
        own["gradients"] += scratch[rank]
        samples = job.batch_size * (rank + 1) // size - job.batch_size * rank // size
        # Results for the others' samples, and gradients of its own samples' for the others' shards.
        sent = served[rank] * (job.batch_size - samples) + (all_served - served[rank]) * samples
        items_by_name = {item: own[item] for item in memory.ITEMS}
        ranks.append(
            RankPlan(
                rank,
                own.total(),
                items_by_name,
                cluster.memory[rank],
                common_seconds + seconds[rank],
                round(sent),
                disk[rank],
            )
        )
    rated = (
        replace(table, hit_rate=None if spec.cache_rows is None else hit_rate(spec))
        for spec, table in zip(job.tables, tables, strict=True)
    )
    return Plan(size, tuple(rated), tuple(ranks))
