"""Short texts on a table's placement, which the terminal and the page share."""

from collections.abc import Iterable

from shardwright.planner.plan import Plan, TablePlan

_TIERS = {"host": "in host memory", "disk": "on disk"}


def cache_column(plan: Plan) -> tuple[str, dict[str, str]] | None:
    """The title of a column on caches, and its cell for each cached table. None if none is."""
    cached = [table for table in plan.tables if table.cache_rows]
    if not cached:
        return None
    cells = {}
    for table in cached:
        hits = f", {table.hit_rate:.1%} hits" if table.hit_rate else ""
        cells[table.name] = f"{table.cache_rows:,} rows{hits}"
    if len({table.backing for table in cached}) == 1:
        return f"{_TIERS[cached[0].backing]}, with a cache of", cells
    return "backing, and cache", {t.name: f"{t.backing}, {cells[t.name]}" for t in cached}


def layout_name(table: TablePlan) -> str:
    """`row_wise x4`, or `grid 2x8` for two stripes of eight pieces."""
    count = len(table.shards)
    if table.sharding == "replicated" or count == 1:
        return table.sharding
    if table.sharding == "grid":
        stripes = len({shard.rows for shard in table.shards})
        return f"grid {stripes}x{count // stripes}"
    return f"{table.sharding} x{count}"


def rank_list(ranks: Iterable[int], most: int = 4) -> str:
    """Ranks in short form: `0-3, 8`."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    names = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    if len(names) > most:
        names = [*names[:most], "..."]
    return ", ".join(names)
