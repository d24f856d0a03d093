"""Each rank's memory, time and traffic under a given placement."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shardwright.planner.cost import memory
from shardwright.planner.cost.hit_rates import hit_rate
from shardwright.planner.cost.step_time import CostModel
from shardwright.planner.cost.traffic import traffic
from shardwright.planner.plan import Plan, RankPlan, TablePlan
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job, TableSpec

# The fields of ShardMemory that add up over a rank's shards. Scratch is reused.
_SUMMED_ITEMS = tuple(item for item in memory.ShardMemory._fields if item != "scratch")


class _ShardCost(NamedTuple):
    owner_memory: memory.ShardMemory
    owner_seconds: float
    source_bytes: int  # on every rank
    source_seconds: float
    returned_bytes: float  # of results, for each sample


def estimate(job: Job, cluster: Cluster, costs: CostModel, tables: Sequence[TablePlan]) -> Plan:
    """The plan that holds `tables`, which are in the order of the job's."""
    world_size = cluster.world_size
    common_bytes = Counter(memory.common_memory(job, cluster))
    common_seconds = costs.base_seconds()
    # These five are by rank.
    held = [dict.fromkeys(_SUMMED_ITEMS, 0) for _ in range(world_size)]
    seconds = [0.0] * world_size
    scratch = [0] * world_size
    disk = [0] * world_size
    served = [0.0] * world_size  # bytes of results that a rank returns for each sample

    @functools.cache
    def price(
        spec: TableSpec, rows: int, width: int, replicated: bool, one_host: bool
    ) -> _ShardCost:
        shard = traffic(job, world_size, spec, rows, width, replicated)
        vectors = spec.features if spec.pooled else spec.pooling * rows / spec.rows
        return _ShardCost(
            owner_memory=memory.shard_memory(job, world_size, shard),
            owner_seconds=costs.owner_seconds(shard, one_host=one_host),
            source_bytes=memory.source_memory(job, world_size, shard),
            source_seconds=costs.source_seconds(shard),
            returned_bytes=0 if replicated else vectors * width * job.wire_bytes,
        )

    for spec, table in zip(job.tables, tables, strict=True):
        replicated = table.sharding == "replicated"
        shards = table.shards if replicated else [s for stripe in table.stripes() for s in stripe]
        one_host = len({shard.rank // cluster.ranks_per_host for shard in shards}) == 1
        owners_by_shape: dict[tuple[int, int], list[int]] = {}
        for shard in shards:
            owners_by_shape.setdefault((shard.height, shard.width), []).append(shard.rank)
        for (height, width), owners in owners_by_shape.items():
            cost = price(spec, height, width, replicated, one_host)
            common_bytes["exchange_buffers"] += len(owners) * cost.source_bytes
            common_seconds += len(owners) * cost.source_seconds
            for rank in owners:
                for item in _SUMMED_ITEMS:
                    held[rank][item] += getattr(cost.owner_memory, item)
                scratch[rank] = max(scratch[rank], cost.owner_memory.scratch)
                disk[rank] += memory.disk_bytes(spec, height)
                seconds[rank] += cost.owner_seconds
                served[rank] += cost.returned_bytes

    ranks = []
    all_served = sum(served)
    for rank in range(world_size):
        rank_bytes = common_bytes + Counter(held[rank])
        rank_bytes["gradients"] += scratch[rank]
        samples = job.batch_size * (rank + 1) // world_size - job.batch_size * rank // world_size
        # Results for the others' samples, and gradients of its own samples' for the others' shards.
        sent = served[rank] * (job.batch_size - samples) + (all_served - served[rank]) * samples
        ranks.append(
            RankPlan(
                rank=rank,
                peak_bytes=rank_bytes.total(),
                items={item: rank_bytes[item] for item in memory.ITEMS},
                memory_bytes=cluster.memory[rank],
                step_seconds=common_seconds + seconds[rank],
                exchange_bytes=round(sent),
                disk_bytes=disk[rank],
            )
        )
    with_hit_rates = tuple(
        replace(table, hit_rate=None if spec.cache_rows is None else hit_rate(spec))
        for spec, table in zip(job.tables, tables, strict=True)
    )
    return Plan(world_size, with_hit_rates, tuple(ranks))
