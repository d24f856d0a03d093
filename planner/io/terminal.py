"""Plans for the terminal."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shardwright.errors import counted
from shardwright.planner.cost.memory import item_name
from shardwright.planner.plan import Plan, RankPlan, TablePlan
from shardwright.units import format_size

_MOST_TABLES = 40
_MOST_RANKS = 16
_BAR_WIDTH = 10
# Column titles for the memory items that differ by rank. The rare ones show only where used.
_USUAL_ITEMS = {
    "weights": "weights",
    "optimizer_state": "optimizer",
    "gradients": "gradients",
    "exchange_buffers": "exchange",
}
_RARE_ITEMS = {"cache": "cache", "key_index": "index", "checkpoint_copy": "copy"}
# The same for the host's memory, of ranks on accelerators.
_HOST_ITEMS = {
    "tables": "tables",
    "key_index": "index",
    "staging": "staging",
    "checkpoint_copy": "copy",
}
_TIERS = {"host": "in host memory", "disk": "on disk"}


def describe(plan: Plan, source: str) -> Group:
    """Each table's placement, each rank's memory, and the step time on hardware from `source`."""
    parts: list[RenderableType] = [_tables(plan), "", _ranks(plan)]
    if len(plan.ranks) > _MOST_RANKS:
        least = format_size(min(rank.peak_bytes for rank in plan.ranks))
        parts.append(
            f"These are the fullest of {len(plan.ranks):,} ranks; the least peak is {least}."
        )
    first = max(plan.ranks, key=_fullness)
    parts.append(f"Each peak includes: {_common(first.items, _USUAL_ITEMS | _RARE_ITEMS)}.")
    if plan.accelerated:
        included = _common(first.host_items, _HOST_ITEMS)
        parts += ["", _hosts(plan), f"Each host peak includes: {included}."]
    parts += ["", *headlines(plan), Text(f"Speeds: {source}.")]
    return Group(*parts)


def _common(items: Mapping[str, int], in_columns: Mapping[str, str]) -> str:
    """The items that all ranks have alike."""
    return ", ".join(
        f"{item_name(item)} {format_size(size)}"
        for item, size in items.items()
        if size and item not in in_columns
    )


def headlines(plan: Plan) -> list[str]:
    kinds = ", ".join(
        f"{n:,} {kind}" for kind, n in Counter(t.sharding for t in plan.tables).items()
    )
    fullest = max(plan.ranks, key=_fullness)
    owners = {shard.rank for table in plan.tables for shard in table.shards}
    idle = plan.world_size - plan.replicas * len(owners)
    time = f"A step takes about {milliseconds(plan.step_seconds)}."
    if plan.lower_bound_seconds:
        time += (
            f" The lower bound is {milliseconds(plan.lower_bound_seconds)}: a gap of {_gap(plan)}."
        )
    fit = (
        f"It fits {counted(plan.world_size, 'rank')}: the fullest needs "
        f"{format_size(fullest.peak_bytes)} of {format_size(fullest.memory_bytes)}"
    )
    if plan.accelerated:
        on_host = max(plan.ranks, key=_host_fullness)
        fit += (
            f" on its device, and {format_size(on_host.host_bytes)} of "
            f"{format_size(on_host.host_memory_bytes)} on its host"
        )
    return [
        f"Tables: {kinds}." + (f" Ranks that hold none: {idle:,}." if idle else ""),
        *_replica_headline(plan),
        f"{fit}.",
        *_cache_headline(plan),
        *_exchange_headline(plan),
        time,
    ]


def _exchange_headline(plan: Plan) -> list[str]:
    most = max(rank.exchange_bytes for rank in plan.ranks)
    lines = []
    if most:
        lines.append(
            f"A rank sends up to {format_size(most)} of vectors and gradients in the mean step."
        )
    if to_replicas := max(rank.replica_bytes for rank in plan.ranks):
        lines.append(f"To its replicas a rank sends up to {format_size(to_replicas)} a step.")
    return lines


def _replica_headline(plan: Plan) -> list[str]:
    if plan.replicas == 1:
        return []
    size = plan.group_size
    return [
        f"{plan.replicas:,} replicas of {counted(size, 'rank')} each hold all tables: rank N "
        f"holds what rank N mod {size} does."
    ]


def _cache_headline(plan: Plan) -> list[str]:
    counts = Counter(table.backing for table in plan.tables if table.cache_rows)
    if not counts:
        return []
    sentences = []
    if counts["host"]:
        sentences.append(f"In host memory: {counted(counts['host'], 'table')}.")
    if counts["disk"]:
        most = format_size(max(rank.disk_bytes for rank in plan.ranks))
        sentences.append(f"On disk: {counted(counts['disk'], 'table')}, up to {most} a rank.")
    return [" ".join([*sentences, "Hit rates are those of a warm cache."])]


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


def compare(plans: Mapping[int, tuple[int, Plan | None]]) -> Table:
    """A row for each world size, given its global batch and its plan, if one fits."""
    accelerated = any(plan and plan.accelerated for _, plan in plans.values())
    host_title = ["host"] if accelerated else []
    table = _grid("ranks", "batch", "peak", "of memory", *host_title, "step", "gap", "samples/s")
    for size, (batch, plan) in plans.items():
        if plan is None:
            table.add_row(f"{size:,}", f"{batch:,}", "", "does not fit")
            continue
        fullest = max(plan.ranks, key=_fullness)
        host = [format_size(max(rank.host_bytes for rank in plan.ranks))] if accelerated else []
        table.add_row(
            f"{size:,}",
            f"{batch:,}",
            format_size(fullest.peak_bytes),
            _bar(_fullness(fullest)),
            *host,
            milliseconds(plan.step_seconds),
            _gap(plan),
            f"{batch / max(plan.step_seconds, 1e-12):,.0f}",
        )
    return table


def _grid(*titles: str, text: tuple[str, ...] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in titles:
        table.add_column(title, justify="left" if title in text else "right", overflow="fold")
    return table


def _tables(plan: Plan) -> Group:
    caches = cache_column(plan)
    titles = ["table", "rows", "dim", "sharding", "ranks"]
    if caches:
        cache_title, cache_cells = caches
        titles.append(cache_title)
    grid = _grid(*titles, text=("table", "sharding", "ranks"))
    shown = plan.tables
    if len(shown) > _MOST_TABLES:
        shown = tuple(sorted(shown, key=lambda table: -table.rows * table.dim)[:_MOST_TABLES])
    for table in shown:
        ranks = rank_list(shard.rank for shard in table.shards)
        name = "".join(c if c.isprintable() else "?" for c in table.name)
        cells = [f"{table.rows:,}", str(table.dim), layout_name(table), ranks]
        if caches:
            cells.append(cache_cells.get(table.name, ""))
        grid.add_row(Text(name), *cells)
    hidden = len(plan.tables) - len(shown)
    if hidden:
        return Group(grid, f"and {hidden:,} smaller tables: output=json or output=html has all.")
    return Group(grid)


def _ranks(plan: Plan) -> Table:
    rare = [item for item in _RARE_ITEMS if any(rank.items[item] for rank in plan.ranks)]
    if rare:  # the usual items are joined in pairs, to fit 80 columns
        columns = {
            "tables": ["weights", "optimizer_state"],
            **{_RARE_ITEMS[item]: [item] for item in rare},
            "buffers": ["gradients", "exchange_buffers"],
        }
    else:
        columns = {title: [item] for item, title in _USUAL_ITEMS.items()}
    grid = _grid("rank", *columns, "peak", "of device" if plan.accelerated else "of memory")
    for rank in _fullest(plan, _fullness):
        sizes = [sum(rank.items[item] for item in items) for items in columns.values()]
        cells = map(format_size, (*sizes, rank.peak_bytes))
        grid.add_row(str(rank.rank), *cells, _bar(_fullness(rank)))
    return grid


def _hosts(plan: Plan) -> Table:
    used = [item for item in _HOST_ITEMS if any(rank.host_items[item] for rank in plan.ranks)]
    grid = _grid("rank", *(_HOST_ITEMS[item] for item in used), "host peak", "of host memory")
    for rank in _fullest(plan, _host_fullness):
        cells = map(format_size, (*(rank.host_items[item] for item in used), rank.host_bytes))
        grid.add_row(str(rank.rank), *cells, _bar(_host_fullness(rank)))
    return grid


def _fullest(plan: Plan, fullness: Callable[[RankPlan], float]) -> list[RankPlan]:
    """As many ranks as are shown, in order."""
    fullest = sorted(plan.ranks, key=fullness, reverse=True)[:_MOST_RANKS]
    return sorted(fullest, key=lambda rank: rank.rank)


def _fullness(rank: RankPlan) -> float:
    return rank.peak_bytes / rank.memory_bytes


def _host_fullness(rank: RankPlan) -> float:
    return rank.host_bytes / rank.host_memory_bytes


def _bar(fullness: float) -> str:
    filled = max(1, round(_BAR_WIDTH * fullness))
    return f"{'█' * filled}{'░' * (_BAR_WIDTH - filled)} {fullness:4.0%}"


def _gap(plan: Plan) -> str:
    if not plan.lower_bound_seconds:
        return ""
    return f"{plan.step_seconds / plan.lower_bound_seconds - 1:.1%}"


def milliseconds(seconds: float) -> str:
    if seconds >= 0.1:
        decimals = 0
    elif seconds >= 0.01:
        decimals = 1
    else:
        decimals = 2
    return f"{seconds * 1e3:,.{decimals}f} ms"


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
