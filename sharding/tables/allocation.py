"""Creates this rank's shards of all tables, in buffers that they share."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardwright.planner.plan import ShardPlan
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.tables.buffers import BufferView, Request, allocate
from shardwright.sharding.tables.table import Shard, Table


class _MatrixKey(NamedTuple):
    """One matrix of one shard: its weights, or one of its optimizer states."""

    table: Table
    shard_plan: ShardPlan
    name: str


def allocate_shards(tables: Sequence[Table], comm: Communicator, disk: Path) -> None:
    """Give each table this rank's shards. State is initialised; weights are not."""
    requests = _requests(tables, comm.rank)
    views = allocate(list(requests.values()), comm.device)
    views_by_shard: dict[tuple[Table, ShardPlan], dict[str, BufferView]] = {}
    for (table, shard_plan, name), view in zip(requests, views, strict=True):
        views_by_shard.setdefault((table, shard_plan), {})[name] = view
        if name != "weight" or table.remapped:
            # Written out even when zero, so that the memory is ours now and not hours later.
            view.matrix.fill_(table.first_state(name))
    for (table, shard_plan), shard_views in views_by_shard.items():
        table.shards[shard_plan] = Shard(table, shard_plan, shard_views)
        if table.cache_rows is not None:
            table.shards[shard_plan].spill(disk)


def _requests(tables: Sequence[Table], rank: int) -> dict[_MatrixKey, Request]:
    """The matrices that `rank` holds, in the order that they lie in memory."""
    local_shards = [
        (table, shard_plan)
        for table in tables
        for stripe in table.stripes
        for shard_plan in stripe
        if shard_plan.rank == rank
    ]
    local_shards.sort(key=lambda shard: shard[0].memory_order(shard[1].width))
    requests: dict[_MatrixKey, Request] = {}
    for table, shard_plan in local_shards:
        layout = {"weight": (table.dtype, False), **table.state_layout()}
        for name, (dtype, rowwise) in layout.items():
            requests[_MatrixKey(table, shard_plan, name)] = Request(
                pool=name,
                dtype=dtype,
                height=table.rows_in_memory(shard_plan),
                width=1 if rowwise else shard_plan.width,
            )
    return requests
