"""Creates this rank's shards of all tables, in buffers that they share."""

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from shardwright.errors import ShardwrightError
from shardwright.host import host_memory
from shardwright.planner.cost.heap import MAPPED_FROM
from shardwright.planner.plan import ShardPlan
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.storage.disk import RowFile
from shardwright.sharding.storage.host_memory import HOST_MEMORY_FIX, HostRows
from shardwright.sharding.tables.buffers import BufferView, Request, allocate
from shardwright.sharding.tables.reduction import by_communicator
from shardwright.sharding.tables.table import LOWER_HALF, Shard, Table
from shardwright.units import format_size


class _MatrixKey(NamedTuple):
    """One matrix of one shard: its weights, or one of its optimizer states."""

    table: Table
    shard_plan: ShardPlan
    name: str


def allocate_shards(tables: Sequence[Table], comm: Communicator, disk: Path) -> None:
    """Give each table this rank's shards. State is initialised; weights are not.

    Collective over `comm`, which has all their ranks: memory or disk space that one rank cannot
    get raises on all.
    """
    if any(table.backing == "host" for table in tables):
        _check_host_memory(tables, comm)
    with comm.raising_on_all_ranks():
        _allocate(tables, comm, disk)
    if comm.device.type == "cpu":
        _keep_outputs_on_the_heap()


def _keep_outputs_on_the_heap() -> None:
    """Spare a step the page faults of its lookups' outputs, which can take a third of its time.

    glibc unmaps freed memory beyond twice the largest block that it has seen freed, up to 32 MiB.
    So this frees one of nearly that size, untouched. A program's own settings for malloc still win.
    """
    torch.empty(MAPPED_FROM - 2**16, dtype=torch.uint8, device="cpu")


def copy_tables(tables: Sequence[Table]) -> list[Table]:
    """Resident tables with the same plans and weights, and new optimizer state. Collective."""
    copies = [Table(table.plan, table.dtype, table.optimizer, table.comm) for table in tables]
    for comm, group in by_communicator(copies).items():
        allocate_shards(group, comm.named("deepcopy"), Path())
    for table, copy in zip(tables, copies, strict=True):
        for place, shard in table.shards.items():
            for name in shard.views.keys() & {"weight", LOWER_HALF}:
                copy.shards[place].views[name].matrix.copy_(shard.views[name].matrix)
    return copies


def _check_host_memory(tables: Sequence[Table], comm: Communicator) -> None:
    """Linux grants memory that it does not have, and kills a process that then uses it."""
    needed = sum(
        table.stored_rows(shard_plan) * _record_bytes(table)
        for table, shard_plan in _local_shards(tables)
        if table.backing == "host"
    )
    in_use = psutil.Process().memory_info().rss
    available = psutil.virtual_memory().available
    report = [socket.gethostname(), needed, in_use, available, host_memory()]
    reports_by_host: dict[str, list[list[int]]] = {}
    for host, *figures in comm.all_gather_json(report):
        reports_by_host.setdefault(host, []).append(figures)
    for host, reports in reports_by_host.items():
        needs, uses, availables, limits = zip(*reports, strict=True)
        free = max(0, min(*availables, min(limits) - sum(uses)))
        if sum(needs) > free:
            raise ShardwrightError(
                f"the tables in host memory need {format_size(sum(needs))} on host {host}, which "
                f"has {format_size(free)} free. {HOST_MEMORY_FIX}"
            )


def _allocate(tables: Sequence[Table], comm: Communicator, disk: Path) -> None:
    requests = _requests(tables)
    try:
        views = allocate(list(requests.values()), comm.device)
    except torch.OutOfMemoryError:
        nbytes = sum(each.height * each.width * each.dtype.itemsize for each in requests.values())
        raise ShardwrightError(
            f"{comm.device} has no room for the {format_size(nbytes)} of rank {comm.rank}'s "
            "tables. Free some, or plan with less memory_per_rank."
        ) from None
    views_by_shard: dict[tuple[Table, ShardPlan], dict[str, BufferView]] = {}
    for (table, shard_plan, name), view in zip(requests, views, strict=True):
        views_by_shard.setdefault((table, shard_plan), {})[name] = view
        if name != "weight" or table.remapped:
            # Written out even when zero, so that the memory is ours now and not hours later.
            view.matrix.fill_(table.first_state(name))
    for (table, shard_plan), shard_views in views_by_shard.items():
        shard = table.shards[shard_plan] = Shard(table, shard_plan, shard_views)
        if table.backing == "host":
            shard.spill(HostRows(table.name, shard.height, _record_bytes(table), comm.device))
        elif table.backing == "disk":
            shard.spill(RowFile(disk, table.name, shard.height, _record_bytes(table)))


def _local_shards(tables: Sequence[Table]) -> list[tuple[Table, ShardPlan]]:
    return [
        (table, shard_plan)
        for table in tables
        for stripe in table.stripes
        for shard_plan in stripe
        if shard_plan.rank == table.comm.rank
    ]


def _layout(table: Table) -> dict[str, tuple[torch.dtype, bool]]:
    """`Table.state_layout`, with the weights first."""
    return {"weight": (table.dtype, False), **table.state_layout()}


def _record_bytes(table: Table) -> int:
    """The bytes of a whole row, with its optimizer state."""
    layout = _layout(table).values()
    return sum(dtype.itemsize * (1 if rowwise else table.dim) for dtype, rowwise in layout)


def _requests(tables: Sequence[Table]) -> dict[_MatrixKey, Request]:
    """The matrices that this rank holds, in the order that they lie in memory."""
    local_shards = _local_shards(tables)
    local_shards.sort(key=lambda shard: shard[0].memory_order(shard[1].width))
    requests: dict[_MatrixKey, Request] = {}
    for table, shard_plan in local_shards:
        for name, (dtype, rowwise) in _layout(table).items():
            requests[_MatrixKey(table, shard_plan, name)] = Request(
                pool=name,
                dtype=dtype,
                height=table.rows_in_memory(shard_plan),
                width=1 if rowwise else shard_plan.width,
            )
    return requests
