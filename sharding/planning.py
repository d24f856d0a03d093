"""Plans for a model: ahead of time, or for the process group that is running."""

import socket
from collections.abc import Mapping

import torch
from torch import nn

from shardwright.planner.cluster import Cluster, host_memory
from shardwright.planner.errors import ShardwrightError
from shardwright.planner.job import DenseModel, Job, TableSpec, allowed_kinds
from shardwright.planner.optimizer import TableOptimizer
from shardwright.planner.plan import Plan
from shardwright.planner.search import make_plan
from shardwright.planner.sizes import parse_size
from shardwright.sharding.discovery import FoundTable, by_table, discover
from shardwright.sharding.ranks import Ranks

Optimizers = TableOptimizer | Mapping[str, TableOptimizer]
Shardings = str | Mapping[str, str]

_SAMPLES_PER_RANK = 512  # assumed where the batch size is not given


def plan(
    model: nn.Module,
    *,
    optimizer: Optimizers,
    world_size: int,
    memory_per_rank: int | str | None = None,
    batch_size: int | None = None,
    sharding: Shardings = "auto",
) -> Plan:
    """Plan an unsharded model, which may be on the meta device. Needs no process group.

    >>> layout = sw.plan(model, optimizer=adagrad, world_size=8, memory_per_rank="16GiB")
    >>> layout.ranks[0].peak_bytes
    >>> model = sw.shard(model, optimizer=adagrad, plan=layout)

    `batch_size` is global. Without `memory_per_rank`, the ranks share this host's memory.
    """
    if world_size < 1:
        raise ShardwrightError(f"world_size must be 1 or more, not {world_size}")
    memory = host_memory() // world_size if memory_per_rank is None else parse_size(memory_per_rank)
    _, tables = discover(model)
    job = describe_job(model, tables, optimizer, sharding, world_size, batch_size)
    return make_plan(job, Cluster((memory,) * world_size))


def table_optimizers(optimizer: Optimizers, tables: list[FoundTable]) -> dict[str, TableOptimizer]:
    """The optimizer of each table that is not frozen."""
    chosen: dict[str, TableOptimizer] = by_table(optimizer, tables, "optimizer", None)
    for value in chosen.values():
        if not isinstance(value, TableOptimizer):
            raise ShardwrightError(f"optimizer must be a TableOptimizer, not {value!r}")
    return {table.name: chosen[table.name] for table in tables if table.weight.requires_grad}


def describe_job(
    model: nn.Module,
    tables: list[FoundTable],
    optimizer: Optimizers,
    sharding: Shardings,
    world_size: int,
    batch_size: int | None = None,
) -> Job:
    optimizers = table_optimizers(optimizer, tables)
    kinds = by_table(sharding, tables, "sharding", "auto")
    specs = tuple(
        TableSpec(
            table.name,
            table.weight.shape[0],
            table.weight.shape[1],
            pooling=table.ids_per_sample,
            features=table.features,
            pooled=table.pooled,
            projected=table.ids_per_sample * table.tied,
            update=optimizers[table.name].for_planner() if table.name in optimizers else None,
            weight_bytes=table.weight.dtype.itemsize,
            kinds=allowed_kinds(kinds[table.name]),
        )
        for table in tables
    )
    dense = sum(p.numel() for p in model.parameters()) - sum(t.weight.numel() for t in tables)
    return Job(specs, batch_size or _SAMPLES_PER_RANK * world_size, dense=DenseModel(dense))


def detect_cluster(ranks: Ranks) -> Cluster:
    """The running ranks, each with its device's memory or its share of its host's. Collective."""
    if ranks.device.type == "cpu":
        own = socket.gethostname(), host_memory()
    else:
        _, total = torch.accelerator.get_memory_info(ranks.device)
        own = f"{socket.gethostname()}/{ranks.device}", total
    reports = ranks.gather_json(own)
    homes = [home for home, _ in reports]
    return Cluster(tuple(size // homes.count(home) for home, size in reports), ranks.device.type)
