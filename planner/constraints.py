"""What a user may ask of a table's placement, and whether it can be met."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field, with_config

from shardwright.errors import ShardwrightError, listing, suggest
from shardwright.planner.plan import TablePlan
from shardwright.planner.specs.job import MAX_TABLES, Backing, TableSpec, allowed_kinds


def as_list(value: object) -> object:
    """One value stands for a list of it."""
    return value if isinstance(value, list | tuple) else [value]


@with_config(ConfigDict(extra="forbid", coerce_numbers_to_str=True))
@dataclass(frozen=True)
class Constraint:
    sharding: Annotated[tuple[str, ...], BeforeValidator(as_list)] | None = None  # kinds allowed
    ranks: Annotated[tuple[int, ...], BeforeValidator(as_list)] | None = None
    group: str | None = None
    cache_rows: Annotated[int, Field(ge=1, lt=2**40)] | None = None  # on disk, by default
    backing: Backing | None = None

    def applied(self, table: TableSpec) -> TableSpec:
        """The table with this constraint written into it."""
        if self.sharding is not None:
            try:
                kinds = {kind: None for name in self.sharding for kind in allowed_kinds(name)}
            except ShardwrightError as error:
                raise ShardwrightError(f"table '{table.name}': {error}") from None
            table = replace(table, kinds=tuple(kinds))
        if self.ranks is not None:
            table = replace(table, ranks=tuple(sorted(set(self.ranks))))
        return replace(
            table,
            group=self.group or table.group,
            cache_rows=self.cache_rows or table.cache_rows,
            backing=self.backing or table.backing,
        )


def constrained(
    tables: Sequence[TableSpec], constraints: Mapping[str, Constraint]
) -> tuple[TableSpec, ...]:
    """The tables, each with the constraint of its name applied."""
    names = {table.name for table in tables}
    unknown = constraints.keys() - names
    if unknown:
        name = min(unknown)
        raise ShardwrightError(
            f"a constraint names '{name}', which is no table. {suggest(name, sorted(names))}"
        )
    return tuple(constraints[t.name].applied(t) if t.name in constraints else t for t in tables)


def units(
    tables: Sequence[TableSpec], world_size: int
) -> list[tuple[list[TableSpec], tuple[int, ...] | None]]:
    """Each table or group, and the ranks open to it. Refuses contradictions."""
    if len(tables) > MAX_TABLES:
        raise ShardwrightError(f"{len(tables):,} tables are more than the limit of {MAX_TABLES:,}")
    for name, count in Counter(table.name for table in tables).items():
        if count > 1:
            raise ShardwrightError(f"{count} tables are named '{name}'")
    groups: dict[object, list[TableSpec]] = {}
    for index, table in enumerate(tables):
        if problem := _contradiction(table, world_size):
            raise ShardwrightError(f"table '{table.name}' {problem}")
        groups.setdefault(table.group or index, []).append(table)
    result = []
    for group, members in groups.items():
        pins = [set(table.ranks) for table in members if table.ranks is not None]
        ranks = tuple(sorted(set.intersection(*pins))) if pins else None
        if ranks == ():
            names = listing(f"'{table.name}'" for table in members)
            raise ShardwrightError(
                f"tables {names} of group '{group}' are pinned to different ranks"
            )
        result.append((members, ranks))
    return result


def _contradiction(table: TableSpec, world_size: int) -> str | None:
    if not table.kinds or table.ranks == ():
        return "is allowed no sharding or no rank"
    if table.backing == "device" and table.cache_rows is not None:
        return "has cache_rows, so its backing must be host or disk"
    obstacle = table.obstacle_to_remapping() if table.remapped else None
    if obstacle:
        place = "in host memory" if table.tier == "host" else "on disk"
        return f"cannot be {'dynamic' if table.dynamic else place}: {obstacle}"
    for rank in table.ranks or ():
        if not 0 <= rank < world_size:
            return f"is pinned to rank {rank}, but the ranks are 0 to {world_size - 1}"
    if table.kinds == ("replicated",) and table.ranks and len(table.ranks) < world_size:
        return "is to be replicated on every rank, but is pinned to some"
    if table.group and "table_wise" not in table.kinds:
        return f"must lie whole on one rank with group '{table.group}', but may not be table_wise"
    return None


def check_honoured(specs: Sequence[TableSpec], tables: Sequence[TablePlan]) -> None:
    """Refuse a given plan that breaks a constraint."""
    group_ranks: dict[str, set[int]] = {}
    for spec, table in zip(specs, tables, strict=True):
        ranks = {shard.rank for shard in table.shards}
        if spec.group:
            group_ranks.setdefault(spec.group, set()).update(ranks)
        if table.sharding not in spec.kinds:
            problem = f"is {table.sharding}, but only {listing(spec.kinds)} is allowed"
        elif spec.ranks is not None and not ranks <= set(spec.ranks):
            problem = f"lies outside the ranks that it is pinned to, {list(spec.ranks)}"
        elif spec.group and len(group_ranks[spec.group]) > 1:
            problem = f"does not lie on one rank with all of group '{spec.group}'"
        elif spec.backing and spec.backing != _backing(table):
            problem = f"has the backing {_backing(table)}, but is constrained to {spec.backing}"
        else:
            continue
        raise ShardwrightError(f"in the plan, table '{spec.name}' {problem}")


def _backing(table: TablePlan) -> Backing:
    return "device" if table.cache_rows is None else table.backing
