"""The ways to lay a table out, priced for the search, and its choices turned back into shards."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from shardwright.planner import constraints
from shardwright.planner.cost import memory
from shardwright.planner.cost.step_time import CostModel
from shardwright.planner.cost.traffic import traffic
from shardwright.planner.plan import Range, ShardPlan, TablePlan, block_ranges, even_ranges
from shardwright.planner.search.problem import Choice, Divisible, Item, Option, Problem
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job, Kind, TableSpec

_TORCHREC_WIDTH = 4
_ROUNDING_BYTES = 16


class Layout(NamedTuple):
    kind: Kind
    stripes: int = 1
    strips: int = 1  # ranges of columns
    one_host: bool = False


class Layouts:
    """The search problem of a job."""

    def __init__(self, job: Job, cluster: Cluster, costs: CostModel) -> None:
        self._job, self._cluster, self._costs = job, cluster, costs
        self._column_unit = _TORCHREC_WIDTH if job.uniform_shards else 1
        self._split_tables = sum(table.kinds == ("column_wise",) for table in job.tables)
        self._units = [
            ([replace(t, kinds=t.open_kinds) if t.remapped else t for t in tables], ranks)
            for tables, ranks in constraints.units(job.tables, cluster.world_size)
        ]
        known: dict[tuple[object, ...], tuple[list[Layout], Item]] = {}  # many tables are alike
        self._priced = []
        for tables, ranks in self._units:
            key = (ranks, *(replace(table, name="") for table in tables))
            if key not in known:
                known[key] = self._price(tables, ranks)
            self._priced.append(known[key])

    def problem(self, rank_memory: tuple[int, ...] | None = None) -> Problem:
        common = sum(memory.common_memory(self._job, self._cluster).values())
        room = tuple(size - common for size in rank_memory or self._cluster.memory)
        items = tuple(item for _, item in self._priced)
        return Problem(items, room, self._cluster.ranks_per_host, self._costs.base_seconds())

    def tables(self, choices: list[Choice]) -> list[TablePlan]:
        placed = {
            table.name: self._shards(table, layouts, choice)
            for (tables, _), (layouts, _), choice in zip(
                self._units, self._priced, choices, strict=True
            )
            for table in tables
        }
        return [placed[table.name] for table in self._job.tables]

    def _price(
        self, tables: list[TableSpec], ranks: tuple[int, ...] | None
    ) -> tuple[list[Layout], Item]:
        table = tables[0]
        if table.group:
            parts = [self._option(member, Layout("table_wise")) for member in tables]
            whole = Option(1, *(sum(part[field] for part in parts) for field in range(1, 5)))  # type: ignore[arg-type]
            return [Layout("table_wise")], Item((whole,), None, ranks)
        layouts = list(self._layouts(table, len(ranks or self._cluster.memory)))
        options = tuple(self._option(table, layout) for layout in layouts)
        uneven = "row_wise" in table.kinds and table.rows > 2 and not self._job.uniform_shards
        return layouts, Item(options, self._stripes(table) if uneven else None, ranks)

    def _stripes(self, table: TableSpec) -> Divisible:
        """A stripe's costs are linear in its rows, so two stripes give them all."""
        least, most = (self._piece(table, rows, table.dim) for rows in (1, table.rows - 1))
        seconds, size, common_seconds, common_size = (
            (most[field] - least[field]) / (table.rows - 2) for field in range(1, 5)
        )
        spare = own_spare = _ROUNDING_BYTES
        if table.remapped:  # caches come in whole rows, and the room for keys grows as a root
            rows = 2 + (7 * math.isqrt(table.rows) + 24 if table.dynamic else 0)
            own_spare += rows * (sum(memory.row_bytes(table, table.dim)) + 4 * memory.SLOT_BYTES)
        piece = least._replace(size=least.size + own_spare, common_size=least.common_size + spare)
        return Divisible(
            table.rows,
            piece,
            seconds,
            max(size, 1),
            table.rows * common_seconds,
            table.rows * common_size,
        )

    def _layouts(self, table: TableSpec, ranks: int) -> Iterator[Layout]:
        kinds, cluster = table.kinds, self._cluster
        most_stripes, most_strips = (
            min(ranks, table.rows),
            min(ranks, table.dim // self._column_unit),
        )
        if "table_wise" in kinds:
            yield Layout("table_wise")
            if cluster.world_size == 1:  # all kinds come to the same
                return
        if "replicated" in kinds and ranks == cluster.world_size:
            yield Layout("replicated")
        if "row_wise" in kinds:
            # Asked for by name, it means all ranks.
            everywhere = kinds == ("row_wise",) or self._job.uniform_shards
            for count in [most_stripes] if everywhere else _counts(most_stripes):
                yield Layout("row_wise", stripes=count)
        if "column_wise" in kinds:
            by_row = table.update is not None and table.update.state_per_row
            # Asked for by name, it means enough pieces for all ranks.
            fewest = -(-ranks // self._split_tables) if kinds == ("column_wise",) else 1
            fewest = min(fewest, most_strips)
            for count in sorted({max(count, fewest) for count in _counts(most_strips)}):
                yield Layout("column_wise", strips=count)
                if by_row and 1 < count <= cluster.ranks_per_host < cluster.world_size:
                    yield Layout("column_wise", strips=count, one_host=True)
        if "grid" in kinds:
            powers = [2**exponent for exponent in range(1, ranks.bit_length())]
            pairs = product(
                (n for n in powers if n <= most_stripes), (n for n in powers if n <= most_strips)
            )
            grids = [Layout("grid", *pair) for pair in pairs if pair[0] * pair[1] <= ranks]
            yield from grids or [Layout("grid")] * (kinds == ("grid",))

    def _option(self, table: TableSpec, layout: Layout) -> Option:
        """All pieces are priced as the largest."""
        if layout.kind == "replicated":
            shard = traffic(self._job, self._cluster.world_size, table, table.rows, table.dim, True)
            size = sum(memory.shard_memory(self._job, self._cluster.world_size, shard))
            return Option(0, 0, 0, self._costs.owner_seconds(shard), size)
        width = -(-table.dim // self._column_unit // layout.strips) * self._column_unit
        piece = self._piece(table, -(-table.rows // layout.stripes), width, layout.one_host)
        count = layout.stripes * layout.strips
        common = count * piece.common_seconds, count * piece.common_size
        return Option(count, piece.seconds, piece.size, *common, layout.one_host)

    def _piece(self, table: TableSpec, rows: int, width: int, one_host: bool = False) -> Option:
        job, ranks = self._job, self._cluster.world_size
        shard = traffic(job, ranks, table, rows, width, False)
        return Option(
            1,
            self._costs.owner_seconds(shard, one_host=one_host),
            sum(memory.shard_memory(job, ranks, shard)),
            self._costs.source_seconds(shard),
            memory.source_memory(job, ranks, shard),
        )

    def _shards(self, table: TableSpec, layouts: list[Layout], choice: Choice) -> TablePlan:
        ranks: list[int] = sorted(choice.ranks)
        columns: list[Range] = [(0, table.dim)]
        if choice.option is None:
            kind: Kind = (
                "table_wise" if len(ranks) == 1 and "table_wise" in table.kinds else "row_wise"
            )
            heights = dict(zip(choice.ranks, choice.units, strict=True))
            rows = list(pairwise(accumulate((heights[rank] for rank in ranks), initial=0)))
        elif (kind := layouts[choice.option].kind) == "replicated":
            ranks = list(range(self._cluster.world_size))
            rows = [(0, table.rows)] * len(ranks)
        else:
            _, stripes, strips, _ = layouts[choice.option]
            # TorchRec's stripes, unless they would leave a rank without one.
            if len(rows := block_ranges(table.rows, stripes)) < stripes:
                rows = even_ranges(table.rows, stripes)
            unit = self._column_unit
            columns = [(a * unit, b * unit) for a, b in even_ranges(table.dim // unit, strips)]
        pieces = zip(ranks, product(rows, columns), strict=True)
        shards = tuple(ShardPlan(rank, *piece) for rank, piece in pieces)
        return TablePlan(table.name, table.rows, table.dim, kind, shards, table.cache_rows)


def _counts(most: int) -> list[int]:
    """Numbers of pieces worth trying: 2, 3, 4, 6, 8, 12 and so on, and `most` itself."""
    steps = {factor << shift for factor in (2, 3) for shift in range(most.bit_length())}
    return sorted({most} | {count for count in steps if count < most})
