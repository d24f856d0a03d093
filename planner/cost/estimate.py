"""Each rank's memory, time and traffic under a given placement."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwright.planner.cost import host_memory, memory
from shardwright.planner.cost.account import account_of
from shardwright.planner.cost.hit_rates import hit_rate
from shardwright.planner.cost.parts import StepTime
from shardwright.planner.cost.replicas import exchange_of
from shardwright.planner.cost.requests import parts_per_bag
from shardwright.planner.cost.step_time import CostModel
from shardwright.planner.cost.traffic import remote_requests, replicated_traffic, traffic
from shardwright.planner.plan import Plan, RankPlan, TablePlan, even_ranges
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job, TableSpec


class _ShardCost(NamedTuple):
    owner_memory: dict[str, int]
    host_memory: dict[str, int]
    owner_time: StepTime
    source_bytes: int  # on every rank
    source_time: StepTime
    link_time: StepTime  # of `owner_time`
    returned_bytes: dict[int, float]  # of results for another rank, by that rank's samples
    replica_bytes: float


def estimate(job: Job, cluster: Cluster, costs: CostModel, tables: Sequence[TablePlan]) -> Plan:
    """The plan that holds `tables`, which are in the order of the job's."""
    assert job.replicas == cluster.replicas
    world_size = cluster.world_size
    account = account_of(cluster)
    common_bytes = account.common_memory(job, cluster)
    common_host_bytes = host_memory.common_memory(job, cluster)
    source_bytes = 0
    common_time = costs.base_time()
    samples = [stop - start for start, stop in even_ranges(job.group_batch, world_size)]
    ranks_by_samples = Counter(samples)
    # These six are by rank.
    held = [Counter(common_bytes) for _ in range(world_size)]
    on_host = [Counter(common_host_bytes) for _ in range(world_size)]
    seconds = np.zeros((world_size, len(common_time)))  # and by part
    disk = [0] * world_size
    on_link = np.zeros_like(seconds)
    to_replicas = [0.0] * world_size
    # By a number of samples, then by owner: the bytes of results for a rank that has so many.
    served = {count: [0.0] * world_size for count in ranks_by_samples}

    @functools.cache
    def price(
        spec: TableSpec, rows: int, width: int, parts: float, replicated: bool, one_host: bool
    ) -> _ShardCost:
        returned_bytes = {}
        if replicated:
            shard = replicated_traffic(job, world_size, spec)
        else:
            shard = traffic(job, world_size, spec, rows, width, parts)
            for count in ranks_by_samples:
                vectors = remote_requests(job, spec, count, rows / spec.rows, parts).vectors
                returned_bytes[count] = vectors * width * job.wire_bytes
        return _ShardCost(
            owner_memory=_nonzero(account.shard_memory(job, cluster, shard)),
            host_memory=_nonzero(host_memory.shard_memory(job, shard)),
            owner_time=costs.owner_time(shard, one_host=one_host),
            source_bytes=account.source_memory(job, cluster, shard),
            source_time=costs.source_time(shard),
            link_time=costs.link_time(shard),
            returned_bytes=returned_bytes,
            replica_bytes=exchange_of(job, shard).sent_bytes(job.replicas),
        )

    for spec, table in zip(job.tables, tables, strict=True):
        replicated = table.sharding == "replicated"
        shards = table.shards if replicated else [s for stripe in table.stripes() for s in stripe]
        one_host = len({shard.rank // cluster.ranks_per_host for shard in shards}) == 1
        heights = Counter(bottom - top for top, bottom in {shard.rows for shard in shards})
        parts = parts_per_bag(spec, heights.items())
        owners_by_shape: dict[tuple[int, int], list[int]] = {}
        for shard in shards:
            owners_by_shape.setdefault((shard.height, shard.width), []).append(shard.rank)
        for (height, width), owners in owners_by_shape.items():
            cost = price(spec, height, width, parts, replicated, one_host)
            source_bytes += len(owners) * cost.source_bytes
            common_time = common_time.plus(cost.source_time.times(len(owners)))
            np.add.at(seconds, owners, cost.owner_time)
            np.add.at(on_link, owners, cost.link_time)
            for rank in owners:
                parts_held = held[rank]
                for part, size in cost.owner_memory.items():
                    if part in account.REUSED:
                        parts_held[part] = max(parts_held[part], size)
                    else:
                        parts_held[part] += size
                disk[rank] += memory.backing_bytes(spec, height, "disk")
                if cost.host_memory:
                    on_host[rank].update(cost.host_memory)
                to_replicas[rank] += cost.replica_bytes
                for count, returned in cost.returned_bytes.items():
                    served[count][rank] += returned

    ranks = []
    host_items = host_memory.ITEMS if cluster.accelerated else ()
    all_served = {count: sum(by_owner) for count, by_owner in served.items()}
    for rank in range(world_size):
        items = account.items(held[rank], source_bytes)
        # Results for all ranks' samples, and gradients of its own samples' for all ranks' shards.
        sent = sum(served[count][rank] * sources for count, sources in ranks_by_samples.items())
        sent += all_served[samples[rank]]
        sent -= 2 * served[samples[rank]][rank]  # what it asks of itself does not leave
        hidden = costs.hidden_time(StepTime(*on_link[rank].tolist()))
        time = common_time.plus(StepTime(*seconds[rank].tolist())).plus(hidden.times(-1))
        ranks.append(
            RankPlan(
                rank=rank,
                peak_bytes=sum(items.values()),
                items=items,
                memory_bytes=cluster.memory[rank],
                step_seconds=time.total,
                exchange_bytes=round(sent),
                disk_bytes=disk[rank],
                host_bytes=sum(on_host[rank][item] for item in host_items),
                host_items={item: on_host[rank][item] for item in host_items},
                host_memory_bytes=cluster.host_memory,
                replica_bytes=round(to_replicas[rank]),
                reserve_bytes=cluster.memory[rank] - cluster.fillable[rank],
                step_items=time._asdict(),
                hidden_items={part: spent for part, spent in hidden._asdict().items() if spent},
            )
        )
    estimated_tables = tuple(
        replace(
            table,
            hit_rate=None if spec.cache_rows is None else hit_rate(spec),
            size_bytes=memory.table_bytes(spec),
        )
        for spec, table in zip(job.tables, tables, strict=True)
    )
    ranks += [replace(ranks[r % world_size], rank=r) for r in range(world_size, cluster.all_ranks)]
    return Plan(
        cluster.all_ranks,
        estimated_tables,
        tuple(ranks),
        replicas=cluster.replicas,
        ranks_per_host=cluster.host_ranks,
    )


def _nonzero(sizes: dict[str, int]) -> dict[str, int]:
    return {name: size for name, size in sizes.items() if size}
