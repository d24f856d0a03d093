"""How a matrix is cut among ranks: a table, or whatever has been computed from one."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

from shardwright.planner.plan import Range, ShardPlan, even_ranges
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.tables.table import Shard, Table


@dataclass(frozen=True)
class Layout:
    """A grid of *tiles*, none of them empty. Tile (i, j) is on the rank `owners[i][j]` of `comm`.

    To each rank, a replicated table is one tile, with a communicator of that rank alone.
    """

    comm: Communicator = field(compare=False)
    row_cuts: tuple[int, ...]  # from 0 to the height
    column_cuts: tuple[int, ...]
    owners: tuple[tuple[int, ...], ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_cuts[-1], self.column_cuts[-1]

    @cached_property
    def stripes(self) -> list[list[ShardPlan]]:
        """The tiles, grouped by rows."""
        return [
            [
                ShardPlan(rank, rows, columns)
                for rank, columns in zip(ranks, pairwise(self.column_cuts), strict=True)
            ]
            for ranks, rows in zip(self.owners, pairwise(self.row_cuts), strict=True)
        ]

    @cached_property
    def tiles_by_rank(self) -> list[list[ShardPlan]]:
        by_rank: list[list[ShardPlan]] = [[] for _ in range(self.comm.size)]
        for stripe in self.stripes:
            for tile in stripe:
                by_rank[tile.rank].append(tile)
        return by_rank

    @property
    def local_tiles(self) -> list[ShardPlan]:
        return self.tiles_by_rank[self.comm.rank]

    def transposed(self) -> Self:
        columns = range(len(self.column_cuts) - 1)
        owners = tuple(tuple(ranks[j] for ranks in self.owners) for j in columns)
        return replace(self, row_cuts=self.column_cuts, column_cuts=self.row_cuts, owners=owners)

    def window(self, rows: Range, columns: Range) -> Self:
        """That of `matrix[rows, columns]`."""
        row_cuts, kept_stripes = _clip(self.row_cuts, rows)
        column_cuts, kept_blocks = _clip(self.column_cuts, columns)
        owners = tuple(tuple(self.owners[i][j] for j in kept_blocks) for i in kept_stripes)
        return replace(self, row_cuts=row_cuts, column_cuts=column_cuts, owners=owners)

    def with_whole_rows(self, width: int) -> Self:
        """One of `width` columns that are not cut. A stripe's owners share its rows evenly."""
        row_cuts = [0]
        owners = []
        for (top, bottom), ranks in zip(pairwise(self.row_cuts), self.owners, strict=True):
            sharing = list(dict.fromkeys(ranks)) or [0]
            for rank, (start, stop) in zip(
                sharing, even_ranges(bottom - top, len(sharing)), strict=True
            ):
                if start < stop:
                    row_cuts.append(top + stop)
                    owners.append((rank,))
        return replace(self, row_cuts=tuple(row_cuts), column_cuts=(0, width), owners=tuple(owners))


def _clip(cuts: tuple[int, ...], span: Range) -> tuple[tuple[int, ...], list[int]]:
    """The cuts of `span`, counted from its start, and the numbers of the ranges that reach it."""
    kept = [number for number, own in enumerate(pairwise(cuts)) if overlap(own, span)]
    return (0, *(min(cuts[number + 1], span[1]) - span[0] for number in kept)), kept


def overlap(first: Range, second: Range) -> Range | None:
    start = max(first[0], second[0])
    stop = min(first[1], second[1])
    return (start, stop) if start < stop else None


def layout_of(table: Table) -> Layout:
    comm = Communicator(table.comm.device, alone=True) if table.replicated else table.comm
    return Layout(
        comm,
        row_cuts=(0, *(stripe[0].rows[1] for stripe in table.stripes)),
        column_cuts=(0, *(place.columns[1] for place in table.stripes[0])),
        owners=tuple(
            tuple(tile_of(table, place).rank for place in stripe) for stripe in table.stripes
        ),
    )


def tile_of(table: Table, place: ShardPlan) -> ShardPlan:
    """The tile in `layout_of(table)` of the shard at `place`."""
    return replace(place, rank=0) if table.replicated else place


def shards_by_tile(table: Table) -> dict[ShardPlan, Shard]:
    return {tile_of(table, place): shard for place, shard in table.shards.items()}
