"""Creates this rank's shards of all tables, in buffers that they share."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardwright.planner.plan import ShardPlan
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.tables.buffers import BufferView, Request, allocate
from shardwright.sharding.tables.table import Shard, Table


class _Wanted(NamedTuple):
    table: Table
    place: ShardPlan
    name: str


def allocate_shards(tables: Sequence[Table], comm: Communicator, disk: Path) -> None:
    """Give each table this rank's shards. State is initialised; weights are not."""
    requests: dict[_Wanted, Request] = {}
    for table in tables:
        layout = {"weight": (table.dtype, False), **table.state_layout()}
        for place in (p for stripe in table.stripes for p in stripe if p.rank == comm.rank):
            for name, (dtype, by_row) in layout.items():
                width = 1 if by_row else place.width
                requests[_Wanted(table, place, name)] = Request(
                    name, dtype, table.rows_in_memory(place), width
                )
    slots: dict[tuple[Table, ShardPlan], dict[str, BufferView]] = {}
    for wanted, slot in zip(requests, allocate(list(requests.values()), comm.device), strict=True):
        slots.setdefault((wanted.table, wanted.place), {})[wanted.name] = slot
        if wanted.name != "weight" or wanted.table.remapped:
            # Written out even when zero, so that the memory is ours now and not hours later.
            slot.matrix.fill_(wanted.table.first_state(wanted.name))
    for (table, place), own in slots.items():
        table.shards[place] = Shard(table, place, own)
        if table.cache_rows is not None:
            table.shards[place].spill(disk)
