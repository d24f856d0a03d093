"""The ways to lay a table out, priced for the search, and its choices turned back into shards."""

import copy
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise, product
from typing import NamedTuple, Self

from shardwright.planner import constraints
from shardwright.planner.cost import memory
from shardwright.planner.cost.account import account_of
from shardwright.planner.cost.requests import parts_per_bag
from shardwright.planner.cost.step_time import CostModel
from shardwright.planner.cost.traffic import Traffic, replicated_traffic, traffic, uneven_traffic
from shardwright.planner.plan import Range, ShardPlan, TablePlan, block_ranges, even_ranges
from shardwright.planner.search.problem import Choice, Divisible, Item, Option, Problem
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job, Kind, TableSpec, room_for_keys

_TORCHREC_WIDTH = 4
_ROUNDING_BYTES = 16


class Layout(NamedTuple):
    kind: Kind
    stripes: int = 1  # ranges of rows
    strips: int = 1  # ranges of columns
    one_host: bool = False


class _Unit(NamedTuple):
    """A table or a group. `layouts[i]` is what `item.options[i]` prices."""

    tables: list[TableSpec]
    layouts: list[Layout]
    item: Item


Prices = dict[tuple[object, ...], tuple[list[Layout], Item]]


class Layouts:
    """The search problem of a job, with an item for each table or group.

    `prices` keeps what has been priced. Jobs may share it if they differ only in their tables'
    caches and kinds, and their clusters only in memory.
    """

    def __init__(
        self, job: Job, cluster: Cluster, costs: CostModel, prices: Prices | None = None
    ) -> None:
        self._job = job
        self._cluster = cluster
        self._costs = costs
        self._account = account_of(cluster)
        self._column_unit = _TORCHREC_WIDTH if job.uniform_shards else 1
        self._column_wise_tables = sum(table.kinds == ("column_wise",) for table in job.tables)
        self._units: list[_Unit] = []
        priced = {} if prices is None else prices  # many tables are alike
        for members, ranks in constraints.units(job.tables, cluster.world_size):
            tables = [replace(t, kinds=t.open_kinds) if t.remapped else t for t in members]
            key = (
                job.cached,
                self._column_wise_tables,
                ranks,
                *(replace(table, name="") for table in tables),
            )
            if key not in priced:
                priced[key] = self._price(tables, ranks)
            layouts, item = priced[key]
            self._units.append(_Unit(tables, layouts, item))

    def problem(self, rank_memory: tuple[int, ...] | None = None) -> Problem:
        """Within the cluster's memory less its reserve, or within `rank_memory`."""
        common = sum(self._account.common_memory(self._job, self._cluster).values())
        room = tuple(size - common for size in rank_memory or self._cluster.fillable)
        items = tuple(unit.item for unit in self._units)
        return Problem(items, room, self._cluster.ranks_per_host, self._costs.base_time().total)

    def of_table(self, name: str) -> list[Layout]:
        """The layouts that are open to a table."""
        return self._units[self._position(name)].layouts

    def narrowed(self, name: str, allowed: Collection[Layout]) -> Self:
        """These, with one table held to some of its layouts."""
        position = self._position(name)
        tables, layouts, item = self._units[position]
        options = dict(zip(layouts, item.options, strict=True))
        item = Item(tuple(options[layout] for layout in allowed), None, item.ranks)
        narrowed = copy.copy(self)
        narrowed._units = list(self._units)
        narrowed._units[position] = _Unit(tables, list(allowed), item)
        return narrowed

    def _position(self, name: str) -> int:
        names = ([table.name for table in unit.tables] for unit in self._units)
        return next(position for position, members in enumerate(names) if name in members)

    def tables(self, choices: list[Choice]) -> list[TablePlan]:
        """The shards that the search's choices stand for, in the order of the job's tables."""
        plans = {}
        for unit, choice in zip(self._units, choices, strict=True):
            for table in unit.tables:
                plans[table.name] = self._shards(table, unit.layouts, choice)
        return [plans[table.name] for table in self._job.tables]

    def _price(
        self, tables: list[TableSpec], ranks: tuple[int, ...] | None
    ) -> tuple[list[Layout], Item]:
        table = tables[0]
        if table.group:
            members = [self._option(member, Layout("table_wise")) for member in tables]
            whole = Option(
                count=1,
                seconds=sum(member.seconds for member in members),
                size=sum(member.size for member in members),
                common_seconds=sum(member.common_seconds for member in members),
                common_size=sum(member.common_size for member in members),
            )
            return [Layout("table_wise")], Item((whole,), None, ranks)
        layouts = list(self._layouts(table, len(ranks or self._cluster.memory)))
        options = tuple(self._option(table, layout) for layout in layouts)
        uneven = "row_wise" in table.kinds and table.rows > 2 and not self._job.uniform_shards
        return layouts, Item(options, self._stripes(table) if uneven else None, ranks)

    def _stripes(self, table: TableSpec) -> Divisible:
        """These costs of a stripe are linear in its rows, so two stripes give them all."""
        world_size = self._cluster.world_size
        least = self._piece(uneven_traffic(self._job, world_size, table, 1))
        most = self._piece(uneven_traffic(self._job, world_size, table, table.rows - 1))
        span = table.rows - 2
        spare = _ROUNDING_BYTES
        if table.remapped:  # caches come in whole rows, and the room for keys grows as a root
            spare_rows = 2
            if table.dynamic:
                spare_rows += room_for_keys(table.rows)
            spare += spare_rows * (sum(memory.row_bytes(table, table.dim)) + 4 * memory.SLOT_BYTES)
        piece = least._replace(
            size=least.size + spare, common_size=least.common_size + _ROUNDING_BYTES
        )
        return Divisible(
            units=table.rows,
            piece=piece,
            unit_seconds=(most.seconds - least.seconds) / span,
            unit_size=max((most.size - least.size) / span, 1),
            common_seconds=table.rows * ((most.common_seconds - least.common_seconds) / span),
            common_size=table.rows * ((most.common_size - least.common_size) / span),
        )

    def _layouts(self, table: TableSpec, ranks: int) -> Iterator[Layout]:
        """The layouts worth pricing, for a table that may use this many ranks."""
        kinds = table.kinds
        cluster = self._cluster
        most_stripes = min(ranks, table.rows)
        most_strips = min(ranks, table.dim // self._column_unit)
        if "table_wise" in kinds:
            yield Layout("table_wise")
            if cluster.world_size == 1:  # all kinds come to the same
                return
        if "replicated" in kinds and ranks == cluster.world_size and self._worth_copies(table):
            yield Layout("replicated")
        if "row_wise" in kinds:
            # Asked for by name, it means all ranks.
            everywhere = kinds == ("row_wise",) or self._job.uniform_shards
            counts = [most_stripes] if everywhere else _counts(most_stripes)
            for count in counts:
                yield Layout("row_wise", stripes=count)
        if "column_wise" in kinds:
            by_row = table.update is not None and table.update.state_per_row
            # Asked for by name, it means enough pieces for all ranks.
            fewest = -(-ranks // self._column_wise_tables) if kinds == ("column_wise",) else 1
            fewest = min(fewest, most_strips)
            for count in sorted({max(count, fewest) for count in _counts(most_strips)}):
                yield Layout("column_wise", strips=count)
                if by_row and 1 < count <= cluster.ranks_per_host < cluster.world_size:
                    yield Layout("column_wise", strips=count, one_host=True)
        if "grid" in kinds:
            powers = [2**exponent for exponent in range(1, ranks.bit_length())]
            grids = [
                Layout("grid", stripes, strips)
                for stripes, strips in product(powers, powers)
                if stripes <= most_stripes and strips <= most_strips and stripes * strips <= ranks
            ]
            yield from grids
            if not grids and kinds == ("grid",):
                yield Layout("grid")

    def _worth_copies(self, table: TableSpec) -> bool:
        """Copies without a dense gradient gather their rows, and an accelerator waits for that."""
        update = table.update
        if not self._cluster.accelerated or update is None or table.kinds == ("replicated",):
            return True
        return table.rows <= update.dense_rows or table.projected > 0

    def _option(self, table: TableSpec, layout: Layout) -> Option:
        """All pieces are priced as the largest."""
        world_size = self._cluster.world_size
        if layout.kind == "replicated":
            shard = replicated_traffic(self._job, world_size, table)
            return Option(
                count=0,
                seconds=0,
                size=0,
                common_seconds=self._costs.owner_time(shard).total,
                common_size=self._size(shard),
            )
        height = -(-table.rows // layout.stripes)
        width = -(-table.dim // self._column_unit // layout.strips) * self._column_unit
        parts = parts_per_bag(table, _stripes_by_height(table.rows, layout.stripes))
        shard = traffic(self._job, world_size, table, height, width, parts)
        piece = self._piece(shard, layout.one_host)
        count = layout.stripes * layout.strips
        return Option(
            count=count,
            seconds=piece.seconds,
            size=piece.size,
            common_seconds=count * piece.common_seconds,
            common_size=count * piece.common_size,
            one_host=layout.one_host,
        )

    def _piece(self, shard: Traffic, one_host: bool = False) -> Option:
        """The costs of one shard."""
        return Option(
            count=1,
            seconds=self._costs.owner_time(shard, one_host=one_host).total,
            size=self._size(shard),
            common_seconds=self._costs.source_time(shard).total,
            common_size=self._account.source_memory(self._job, self._cluster, shard),
        )

    def _size(self, shard: Traffic) -> int:
        return sum(self._account.shard_memory(self._job, self._cluster, shard).values())

    def _shards(self, table: TableSpec, layouts: list[Layout], choice: Choice) -> TablePlan:
        ranks: list[int] = sorted(choice.ranks)
        columns: list[Range] = [(0, table.dim)]
        if choice.option is None:
            kind: Kind = (
                "table_wise" if len(ranks) == 1 and "table_wise" in table.kinds else "row_wise"
            )
            heights = dict(zip(choice.ranks, choice.units, strict=True))
            rows = list(pairwise(accumulate((heights[rank] for rank in ranks), initial=0)))
        elif layouts[choice.option].kind == "replicated":
            kind = "replicated"
            ranks = list(range(self._cluster.world_size))
            rows = [(0, table.rows)] * len(ranks)
        else:
            layout = layouts[choice.option]
            kind = layout.kind
            rows = _stripe_ranges(table.rows, layout.stripes)
            unit = self._column_unit
            strips = even_ranges(table.dim // unit, layout.strips)
            columns = [(start * unit, stop * unit) for start, stop in strips]
        shards = tuple(
            ShardPlan(rank, row_range, column_range)
            for rank, (row_range, column_range) in zip(ranks, product(rows, columns), strict=True)
        )
        plan = TablePlan(table.name, table.rows, table.dim, kind, shards)
        if table.tier is None:
            return plan
        return replace(plan, cache_rows=table.cache_rows, backing=table.tier)


def _stripe_ranges(rows: int, stripes: int) -> list[Range]:
    """TorchRec's stripes, unless they would leave a rank without one."""
    blocks = block_ranges(rows, stripes)
    return blocks if len(blocks) == stripes else even_ranges(rows, stripes)


def _stripes_by_height(rows: int, stripes: int) -> list[tuple[int, int]]:
    """Each height in `_stripe_ranges`, and how many have it. To list them all would be slow."""
    height = -(-rows // stripes)
    last = rows - height * (stripes - 1)
    if last > 0:
        return [(height, stripes)] if last == height else [(height, stripes - 1), (last, 1)]
    taller = rows % stripes
    return [(height, taller), (height - 1, stripes - taller)]


def _counts(most: int) -> list[int]:
    """Numbers of pieces worth trying: 2, 3, 4, 6, 8, 12 and so on, and `most` itself."""
    steps = {factor << shift for factor in (2, 3) for shift in range(most.bit_length())}
    return sorted({most} | {count for count in steps if count < most})
