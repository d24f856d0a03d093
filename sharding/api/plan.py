"""Plans for a model: ahead of time, or for the process group that is running."""

import socket
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardwright.documents import validated
from shardwright.errors import ShardwrightError
from shardwright.host import host_memory
from shardwright.planner.constraints import Constraint, constrained
from shardwright.planner.make_plan import make_plan
from shardwright.planner.plan import Plan
from shardwright.planner.specs.cluster import ACCELERATOR_RESERVE, Cluster, usable_host_memory
from shardwright.planner.specs.hardware import load_hardware
from shardwright.planner.specs.job import (
    MAX_RANKS,
    SAMPLES_PER_RANK,
    DenseModel,
    Job,
    TableSpec,
    allowed_kinds,
)
from shardwright.planner.specs.libraries import compiler_bytes
from shardwright.planner.specs.optimizer import TableOptimizer
from shardwright.sharding.api.device import device_identity
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.discovery import (
    DiscoveredModule,
    DiscoveredTable,
    discover,
    setting_by_table,
)
from shardwright.sharding.exclusion import Exclusions, excluded_modules
from shardwright.sharding.integrations.forms import integrated_forms
from shardwright.sharding.integrations.unsupported import refuse_unsupported
from shardwright.units import parse_size

Optimizers = TableOptimizer | Mapping[str, TableOptimizer]
Shardings = str | Mapping[str, str]


def plan(
    model: nn.Module,
    *,
    optimizer: Optimizers,
    world_size: int,
    memory_per_rank: int | str | None = None,
    host_memory_per_rank: int | str | None = None,
    disk_per_rank: int | str | None = None,
    batch_size: int | None = None,
    sharding: Shardings = "auto",
    constraints: Mapping[str, Mapping[str, Any]] | None = None,
    exclude: Exclusions = (),
    replicas: int = 1,
    reserve: float | None = None,
) -> Plan:
    """Decide which rank will hold which part of each table. It needs no process group.

    >>> adagrad = sw.TableOptimizer("adagrad", lr=0.1)
    >>> layout = sw.plan(model, optimizer=adagrad, world_size=8, memory_per_rank="16GiB")
    >>> layout.ranks[0].peak_bytes
    >>> model = sw.shard(model, optimizer=adagrad, plan=layout)  # on each of the 8 ranks

    Args:
        model: an unsharded model, which may be on the meta device. It is not changed.
        optimizer: as for `shard`. The optimizer's state counts towards a table's size.
        world_size: the number of ranks, over all replicas.
        memory_per_rank: in bytes, or as `"16GiB"`. By default the ranks share this host's memory.
        host_memory_per_rank: with this, the plan is for GPUs of `memory_per_rank` each, and tables
            that do not fit them go to the host.
        disk_per_rank: with this, tables that fit nowhere else go to disk.
        batch_size: the samples of a step, over all ranks. By default 512 a rank.
        sharding: as for `shard`.
        constraints: by table name, as in `{"user": {"ranks": [1]}}`. Each may give the table's
            allowed `sharding` kinds, its `ranks`, a `group` of tables that lie whole on one rank,
            its `backing` (device, host or disk) and its `cache_rows`.
        exclude: as for `shard`.
        replicas: the first dimension of a mesh of shape (replicate, shard). A constraint's ranks,
            and a shard's, are counted within one replica.
        reserve: the share of a rank's memory to leave free: by default 0.1 on GPUs, and else 0.

    Returns:
        A plan for `shard`. Its memory estimate does not count the dense model's activations.
    """
    if not 1 <= world_size <= MAX_RANKS:
        raise ShardwrightError(f"world_size must be from 1 to {MAX_RANKS:,}, not {world_size}")
    if batch_size is not None and batch_size < 1:
        raise ShardwrightError(f"batch_size must be 1 or more, not {batch_size}")
    on_gpus = host_memory_per_rank is not None
    if reserve is None:
        reserve = ACCELERATOR_RESERVE if on_gpus else 0
    if not 0 <= reserve < 1:
        raise ShardwrightError(f"reserve must be 0 or more, and less than 1, not {reserve}")
    if on_gpus and memory_per_rank is None:
        raise ShardwrightError("host_memory_per_rank needs memory_per_rank, the memory of a GPU")
    memory = host_memory() // world_size if memory_per_rank is None else parse_size(memory_per_rank)
    disk = parse_size(disk_per_rank) if disk_per_rank else 0
    _, tables = find_tables(model, exclude, world_size)
    job = job_for_model(
        model, tables, optimizer, sharding, world_size=world_size, batch_size=batch_size
    )
    table_constraints = {
        name: validated(Constraint, dict(fields), f"the constraint on '{name}' is malformed")
        for name, fields in (constraints or {}).items()
    }
    job = replace(job, tables=constrained(job.tables, table_constraints), replicas=replicas)
    hardware = load_hardware(None, "cuda" if on_gpus else "cpu")
    cluster = Cluster(
        memory=(memory,) * world_size,
        ranks_per_host=min(world_size, hardware.ranks_per_host or world_size),
        hardware=hardware,
        disk=disk,
        host_memory=0 if host_memory_per_rank is None else parse_size(host_memory_per_rank),
        reserve=reserve,
    )
    return make_plan(job, cluster.in_replicas(replicas))


def find_tables(
    model: nn.Module, exclude: Exclusions, world_size: int
) -> tuple[list[DiscoveredModule], list[DiscoveredTable]]:
    """As `discover`, with the modules of other libraries."""
    excluded = excluded_modules(model, exclude)
    found = discover(model, integrated_forms(), excluded)
    refuse_unsupported(model, world_size, excluded)
    return found


def table_optimizers(
    optimizer: Optimizers, tables: list[DiscoveredTable]
) -> dict[str, TableOptimizer]:
    """The optimizer of each table that is not frozen."""
    by_name: dict[str, TableOptimizer] = setting_by_table(
        optimizer, tables, "optimizer", default=None
    )
    for value in by_name.values():
        if not isinstance(value, TableOptimizer):
            raise ShardwrightError(f"optimizer must be a TableOptimizer, not {value!r}")
    return {table.name: by_name[table.name] for table in tables if table.weight.requires_grad}


def job_for_model(
    model: nn.Module,
    tables: list[DiscoveredTable],
    optimizer: Optimizers,
    sharding: Shardings,
    world_size: int,
    batch_size: int | None = None,
) -> Job:
    """The planner's description of `model`, whose tables `discover` has listed."""
    optimizers = table_optimizers(optimizer, tables)
    kinds = setting_by_table(sharding, tables, "sharding", default="auto")
    specs = tuple(
        TableSpec(
            name=table.name,
            rows=table.weight.shape[0],
            dim=table.weight.shape[1],
            pooling=table.ids_per_sample,
            features=table.features,
            pooled=table.pooled,
            may_pad=table.padded,
            in_own_collection=table.in_own_collection,
            projected=table.ids_per_sample if table.tied else 0,
            update=optimizers[table.name].for_planner() if table.name in optimizers else None,
            weight_bytes=table.weight.dtype.itemsize,
            kinds=allowed_kinds(kinds[table.name]),
            dynamic=table.dynamic,
        )
        for table in tables
    )
    all_values = sum(parameter.numel() for parameter in model.parameters())
    table_values = sum(table.weight.numel() for table in tables)
    return Job(
        tables=specs,
        batch_size=batch_size or SAMPLES_PER_RANK * world_size,
        dense=DenseModel(all_values - table_values),
        library_bytes=compiler_bytes(),
    )


def plan_on_first_rank(comm: Communicator, make: Callable[[], Plan]) -> Plan:
    """The plan that `make` gives on rank 0, so that hosts with other CPUs cannot differ."""
    if comm.size == 1:
        return make()
    text = ""
    with comm.raising_on_all_ranks():
        if comm.rank == 0:
            text = make().to_json()
    return Plan.from_json(comm.broadcast_text(text))


def detect_cluster(comm: Communicator) -> Cluster:
    """The running ranks, each with its share of its device's memory and its host's. Collective."""
    accelerated = comm.device.type != "cpu"
    host_bytes = device_bytes = host_memory()
    if accelerated:
        _, device_bytes = torch.accelerator.get_memory_info(comm.device)
    reports = comm.all_gather_json(
        [socket.gethostname(), device_identity(comm.device), device_bytes, host_bytes]
    )
    ranks_on_device = Counter((host, device) for host, device, _, _ in reports)
    ranks_on_host = Counter(host for host, _, _, _ in reports)
    host_share = min(size // ranks_on_host[host] for host, _, _, size in reports)
    first_host, *_ = reports[0]
    return Cluster(
        memory=tuple(size // ranks_on_device[host, device] for host, device, size, _ in reports),
        ranks_per_host=ranks_on_host[first_host],
        hardware=load_hardware(None, comm.device.type),
        host_memory=usable_host_memory(host_share) if accelerated else 0,
        nccl=max(ranks_on_device.values()) == 1,  # it refuses two ranks on one device
        reserve=ACCELERATOR_RESERVE if accelerated else 0,
    )
