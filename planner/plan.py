"""A plan: plain data that says which rank holds which rectangle of which table."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

from shardwright.documents import validated
from shardwright.errors import ShardwrightError, counted, suggest
from shardwright.planner.specs.cluster import shard_group_size
from shardwright.planner.specs.job import MAX_RANKS, Kind, Tier

# 1 has no caches, 2 has them over disk alone, and 3 has no replicas. All read as they are.
FORMAT_VERSION = 4
_WITHOUT_REPLICAS = 3  # a plan that has none is still written as this

Range = tuple[int, int]


@dataclass(frozen=True)
class ShardPlan:
    """Rows [from, to) and columns [from, to) of a table, on one rank."""

    rank: int
    rows: Range
    columns: Range

    @property
    def height(self) -> int:
        return self.rows[1] - self.rows[0]

    @property
    def width(self) -> int:
        return self.columns[1] - self.columns[0]


@dataclass(frozen=True)
class TablePlan:
    """The shards of one table: they tile it, or each is a whole copy if it is replicated."""

    name: str
    rows: int
    dim: int
    sharding: Kind
    shards: tuple[ShardPlan, ...]
    cache_rows: int | None = None  # its shards share a cache of so many rows, on the device
    hit_rate: float | None = None  # expected of that cache, once it is warm
    backing: Tier = "disk"  # where all rows of a cached table lie
    size_bytes: int | None = field(default=None, compare=False)  # of one copy, with optimizer state

    def stripes(self) -> list[list[ShardPlan]]:
        """The shards, cut at every row and column boundary and grouped by rows, left to right.

        Any tiling becomes a grid: the members of a stripe see the same ids, and all stripes have
        the same columns. Empty shards drop out.
        """
        shards = [shard for shard in self.shards if shard.height and shard.width]
        row_cuts = sorted({0, self.rows, *(edge for shard in shards for edge in shard.rows)})
        column_cuts = sorted({edge for shard in shards for edge in shard.columns})
        stripes: dict[Range, list[ShardPlan]] = {rows: [] for rows in pairwise(row_cuts)}
        for shard in shards:
            for rows in _cut(shard.rows, row_cuts):
                for columns in _cut(shard.columns, column_cuts):
                    stripes[rows].append(ShardPlan(shard.rank, rows, columns))
        return [sorted(stripe, key=lambda shard: shard.columns) for stripe in stripes.values()]

    def check(self, world_size: int) -> None:
        """Refuse shards that miss a value, hold it twice, or name no rank."""
        problem = self._misplaced(world_size)
        if problem is None and self.sharding == "replicated":
            problem = self._not_copies(world_size)
        elif problem is None:
            problem = self._not_tiling()
        if problem:
            raise ShardwrightError(f"the plan for table '{self.name}' {problem}")

    def _misplaced(self, world_size: int) -> str | None:
        if self.cache_rows is not None and self.cache_rows < 1:
            return f"has a cache of {self.cache_rows} rows"
        for shard in self.shards:
            if not 0 <= shard.rank < world_size:
                return f"names rank {shard.rank}, but the ranks are 0 to {world_size - 1}"
            for axis, (start, stop), size in (
                ("rows", shard.rows, self.rows),
                ("columns", shard.columns, self.dim),
            ):
                if not 0 <= start <= stop <= size:
                    return f"has a shard of {axis} [{start}, {stop}), outside [0, {size})"
        return None

    def _not_copies(self, world_size: int) -> str | None:
        copies = [ShardPlan(rank, (0, self.rows), (0, self.dim)) for rank in range(world_size)]
        if sorted(self.shards, key=lambda shard: shard.rank) != copies:
            return f"is replicated, so it needs one whole copy on each of the {world_size} ranks"
        return None

    def _not_tiling(self) -> str | None:
        top = 0
        for stripe in self.stripes():
            if not stripe:
                return f"leaves row {top} on no rank"
            edges = [(0, 0), *(shard.columns for shard in stripe), (self.dim, self.dim)]
            for (_, end), (start, _) in pairwise(edges):
                if start > end:
                    return f"leaves row {top}, column {end} on no rank"
                if start < end:
                    return f"has shards that overlap at row {top}, column {start}"
            top = stripe[0].rows[1]
        return None


@dataclass(frozen=True)
class RankPlan:
    """What one rank is expected to need."""

    rank: int
    peak_bytes: int
    items: dict[str, int]  # they sum to peak_bytes
    memory_bytes: int  # what it may use
    step_seconds: float
    exchange_bytes: int  # of vectors and their gradients, sent to its group in the mean step
    disk_bytes: int = 0
    # On an accelerator, the fields above are of the device, and these of its host.
    host_bytes: int = 0
    host_items: dict[str, int] = field(default_factory=dict)  # they sum to host_bytes
    host_memory_bytes: int = 0  # what it may use
    replica_bytes: int = 0  # of its shards' gradients, sent to their replicas in the mean step
    reserve_bytes: int = 0  # of memory_bytes, which the planner was to leave free
    step_items: dict[str, float] = field(default_factory=dict)  # they sum to step_seconds
    hidden_items: dict[str, float] = field(default_factory=dict)  # more, during dense compute

    @property
    def free_bytes(self) -> int:
        return self.memory_bytes - self.peak_bytes

    @property
    def fullness(self) -> float:
        return self.peak_bytes / self.memory_bytes

    @property
    def host_fullness(self) -> float:
        return self.host_bytes / self.host_memory_bytes


@dataclass(frozen=True)
class Plan:
    """Where every table lives, and what that asks of each rank. `plan` makes one, for `shard`.

    >>> Path("plan.json").write_text(layout.to_json())
    >>> sw.Plan.from_json(Path("plan.json").read_text()) == layout
    True

    Attributes:
        world_size: the number of ranks, over all replicas.
        tables: for each table, its `name`, `rows`, `dim`, kind of `sharding` and `shards`. A shard
            has a `rank`, and the ranges [from, to) of its `rows` and `columns`.
        ranks: the estimate for each rank, such as its `peak_bytes` and `step_seconds`.
        lower_bound_seconds: no layout that was searched has a shorter step than this.
        replicas: the ranks form this many shard groups of consecutive ranks, each of which holds
            all tables. A shard's rank is counted within its group.
        ranks_per_host: the number that the estimates assume.
    """

    world_size: int
    tables: tuple[TablePlan, ...]
    ranks: tuple[RankPlan, ...] = ()
    lower_bound_seconds: float | None = None  # of the step, over all layouts that were searched
    replicas: int = 1
    ranks_per_host: int | None = None  # that `ranks` was worked out for

    @property
    def group_size(self) -> int:
        """The ranks of one shard group."""
        return self.world_size // self.replicas

    @property
    def step_seconds(self) -> float:
        """The slowest rank's step time, as the cost model has it."""
        return max((rank.step_seconds for rank in self.ranks), default=0.0)

    @property
    def slowest(self) -> RankPlan:
        """The estimate for the rank with the longest step."""
        return max(self.ranks, key=lambda rank: rank.step_seconds)

    @property
    def fullest(self) -> RankPlan:
        """The estimate for the rank that uses the largest share of its memory."""
        return max(self.ranks, key=lambda rank: rank.fullness)

    @property
    def uses_reserve(self) -> bool:
        return any(rank.free_bytes < rank.reserve_bytes for rank in self.ranks)

    @property
    def accelerated(self) -> bool:
        """Whether it was made for ranks on accelerators, which have two memories."""
        return any(rank.host_items for rank in self.ranks)

    def table(self, name: str) -> TablePlan:
        """The placement of the table `name`."""
        return next(table for table in self.tables if table.name == name)

    def for_tables(
        self, shapes: dict[str, tuple[int, int]], world_size: int, replicas: int = 1
    ) -> list[TablePlan]:
        """The placement of each of these tables, once the plan is seen to be made for them."""
        if self.world_size != world_size:
            problem = f"the plan is for {self.world_size} ranks, but the world size is {world_size}"
            if replicas > 1:
                problem += f". Plan for all ranks: world_size={world_size}, replicas={replicas}."
            raise ShardwrightError(problem)
        if self.replicas != replicas:
            raise ShardwrightError(
                f"the plan is for {counted(self.replicas, 'replica')} of the tables, but the ranks "
                f"form {replicas}. Plan again with replicas={replicas}."
            )
        tables = {table.name: table for table in self.tables}
        for name, count in Counter(table.name for table in self.tables).items():
            if count > 1:
                raise ShardwrightError(f"the plan places table '{name}' {count} times")
            if name not in shapes:
                raise ShardwrightError(
                    f"the plan places '{name}', which is no table here. {suggest(name, shapes)}"
                )
        for name, (rows, dim) in shapes.items():
            if name not in tables:
                raise ShardwrightError(f"the plan does not place table '{name}'")
            if (tables[name].rows, tables[name].dim) != (rows, dim):
                raise ShardwrightError(
                    f"table '{name}' is {rows:,} x {dim}, but the plan is for "
                    f"{tables[name].rows:,} x {tables[name].dim}"
                )
            tables[name].check(self.group_size)
        return [tables[name] for name in shapes]

    def to_json(self) -> str:
        """The plan as JSON, a line for each table and rank."""
        fields: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(self)}
        if self.replicas == 1:
            fields["format_version"] = _WITHOUT_REPLICAS
            del fields["replicas"]
            for rank in fields["ranks"]:
                del rank["replica_bytes"]
        for table in fields["tables"]:
            if table["cache_rows"] is None:
                del table["backing"]
        lines = []
        for key, value in fields.items():
            if isinstance(value, tuple):
                entries = ",\n  ".join(map(json.dumps, value))
                lines.append(f' "{key}": [\n  {entries}\n ]')
            else:
                lines.append(f' "{key}": {json.dumps(value)}')
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @staticmethod
    def from_json(text: str) -> "Plan":
        """Read and check what `to_json` wrote."""
        try:
            fields = json.loads(text.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise ShardwrightError(f"the plan is not valid JSON: {error}") from None
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if version not in (1, 2, _WITHOUT_REPLICAS, FORMAT_VERSION):
            raise ShardwrightError(
                f"the plan has format_version {version}, and we read up to {FORMAT_VERSION}"
            )
        ranks = fields.get("ranks")
        if isinstance(ranks, list):
            fields.setdefault("world_size", len(ranks))
        plan = validated(Plan, fields, "the plan is malformed")
        if not 1 <= plan.world_size <= MAX_RANKS:
            raise ShardwrightError(f"the plan's world_size must be from 1 to {MAX_RANKS:,}")
        shard_group_size(plan.world_size, plan.replicas)
        if plan.ranks_per_host is not None and plan.ranks_per_host < 1:
            raise ShardwrightError("the plan's ranks_per_host must be 1 or more")
        for table in plan.tables:
            table.check(plan.group_size)
        return plan


def _cut(span: Range, cuts: list[int]) -> list[Range]:
    """`span` in pieces between the ascending `cuts`, which include both of its ends."""
    return list(pairwise(cuts[bisect_left(cuts, span[0]) : bisect_right(cuts, span[1])]))


def cached_rows(cache_rows: int, table_rows: int, height: int) -> int:
    """A shard's share of its table's cache."""
    return -(-min(cache_rows, 2 * table_rows) * height // table_rows)


def block_ranges(size: int, parts: int) -> list[Range]:
    """[0, size) in at most `parts` ranges of one length, but for the last: TorchRec's stripes."""
    length = -(-size // parts)
    return [(start, min(start + length, size)) for start in range(0, size, length)]


def even_ranges(size: int, parts: int) -> list[Range]:
    """[0, size) in `parts` ranges whose lengths differ by at most one."""
    return list(pairwise(size * part // parts for part in range(parts + 1)))
