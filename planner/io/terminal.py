"""Plans for the terminal."""

from collections import Counter
from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shardwright.planner.cost.memory import ITEMS
from shardwright.planner.plan import Plan, RankPlan, TablePlan
from shardwright.units import format_size

_MOST_TABLES, _MOST_RANKS, _BAR = 40, 16, 10
_OWN_ITEMS = {
    "weights": "weights",
    "optimizer_state": "optimizer",
    "gradients": "gradients",
    "exchange_buffers": "exchange",
}
_RARE_ITEMS = {"cache": "cache", "key_index": "index", "checkpoint_copy": "copy"}


def describe(plan: Plan, source: str) -> Group:
    """Each table's placement, each rank's memory, and the step time on hardware from `source`."""
    parts: list[RenderableType] = [_tables(plan), "", _ranks(plan)]
    if len(plan.ranks) > _MOST_RANKS:
        least = format_size(min(rank.peak_bytes for rank in plan.ranks))
        parts.append(
            f"These are the fullest of {len(plan.ranks):,} ranks; the least peak is {least}."
        )
    common = (i for i in ITEMS if i not in _OWN_ITEMS | _RARE_ITEMS)
    included = ", ".join(
        f"{i.replace('_', ' ')} {format_size(plan.ranks[0].items[i])}" for i in common
    )
    parts += [f"Each peak includes: {included}.", "", *headlines(plan), Text(f"Speeds: {source}.")]
    return Group(*parts)


def headlines(plan: Plan) -> list[str]:
    kinds = ", ".join(
        f"{n:,} {kind}" for kind, n in Counter(t.sharding for t in plan.tables).items()
    )
    fullest = max(plan.ranks, key=_fullness)
    idle = plan.world_size - len({shard.rank for table in plan.tables for shard in table.shards})
    time = f"A step takes about {milliseconds(plan.step_seconds)}."
    if plan.lower_bound_seconds:
        time += (
            f" The lower bound is {milliseconds(plan.lower_bound_seconds)}: a gap of {_gap(plan)}."
        )
    return [
        f"Tables: {kinds}." + (f" Ranks that hold none: {idle:,}." if idle else ""),
        f"It fits {plan.world_size:,} rank{'s' * (plan.world_size > 1)}: the fullest needs "
        f"{format_size(fullest.peak_bytes)} of {format_size(fullest.memory_bytes)}.",
        *_disk_headline(plan),
        time,
    ]


def _disk_headline(plan: Plan) -> list[str]:
    if not (count := sum(table.cache_rows is not None for table in plan.tables)):
        return []
    most = format_size(max(rank.disk_bytes for rank in plan.ranks))
    return [
        f"On disk: {count:,} table{'s' * (count > 1)}, up to {most} a rank. Hit rates are those "
        "of a warm cache."
    ]


def cache_note(table: TablePlan) -> str:
    if table.cache_rows is None:
        return ""
    return f"{table.cache_rows:,} rows" + (f", {table.hit_rate:.1%} hits" if table.hit_rate else "")


def compare(plans: Mapping[int, tuple[int, Plan | None]]) -> Table:
    """A row for each world size, given its global batch and its plan, if one fits."""
    table = _grid("ranks", "batch", "peak", "of memory", "step", "gap", "samples/s")
    for size, (batch, plan) in plans.items():
        if plan is None:
            table.add_row(f"{size:,}", f"{batch:,}", "", "does not fit")
            continue
        fullest, seconds = max(plan.ranks, key=_fullness), plan.step_seconds
        cells = format_size(fullest.peak_bytes), _bar(fullest), milliseconds(seconds), _gap(plan)
        table.add_row(f"{size:,}", f"{batch:,}", *cells, f"{batch / max(seconds, 1e-12):,.0f}")
    return table


def _grid(*titles: str, text: tuple[str, ...] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in titles:
        table.add_column(title, justify="left" if title in text else "right", overflow="fold")
    return table


def _tables(plan: Plan) -> Group:
    cached = any(table.cache_rows for table in plan.tables)
    titles = "table", "rows", "dim", "sharding", "ranks", *["on disk, with a cache of"] * cached
    grid = _grid(*titles, text=("table", "sharding", "ranks"))
    shown = plan.tables
    if len(shown) > _MOST_TABLES:
        shown = tuple(sorted(shown, key=lambda table: -table.rows * table.dim)[:_MOST_TABLES])
    for table in shown:
        ranks = rank_list(shard.rank for shard in table.shards)
        name = "".join(c if c.isprintable() else "?" for c in table.name)
        cells = f"{table.rows:,}", str(table.dim), layout_name(table), ranks
        grid.add_row(Text(name), *cells, *[cache_note(table)] * cached)
    rest = len(plan.tables) - len(shown)
    return Group(
        grid, *[f"and {rest:,} smaller tables: output=json or output=html has all."] * bool(rest)
    )


def _ranks(plan: Plan) -> Table:
    columns = {title: [item] for item, title in _OWN_ITEMS.items()}
    if rare := [item for item in _RARE_ITEMS if any(rank.items[item] for rank in plan.ranks)]:
        tables, buffers = [*_OWN_ITEMS][:2], [*_OWN_ITEMS][2:]  # joined, to fit 80 columns
        columns = {"tables": tables, **{_RARE_ITEMS[i]: [i] for i in rare}, "buffers": buffers}
    grid = _grid("rank", *columns, "peak", "of memory")
    fullest = sorted(plan.ranks, key=_fullness, reverse=True)[:_MOST_RANKS]
    for rank in sorted(fullest, key=lambda rank: rank.rank):
        sizes = (sum(rank.items[item] for item in items) for items in columns.values())
        grid.add_row(str(rank.rank), *map(format_size, (*sizes, rank.peak_bytes)), _bar(rank))
    return grid


def _fullness(rank: RankPlan) -> float:
    return rank.peak_bytes / rank.memory_bytes


def _bar(rank: RankPlan) -> str:
    filled = max(1, round(_BAR * _fullness(rank)))
    return f"{'█' * filled}{'░' * (_BAR - filled)} {_fullness(rank):4.0%}"


def _gap(plan: Plan) -> str:
    return (
        f"{plan.step_seconds / plan.lower_bound_seconds - 1:.1%}"
        if plan.lower_bound_seconds
        else ""
    )


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f} ms"


def layout_name(table: TablePlan) -> str:
    """`row_wise x4`, or `grid 2x8` for two stripes of eight pieces."""
    count, stripes = len(table.shards), len({shard.rows for shard in table.shards})
    if table.sharding == "replicated" or count == 1:
        return table.sharding
    return (
        f"grid {stripes}x{count // stripes}"
        if table.sharding == "grid"
        else f"{table.sharding} x{count}"
    )


def rank_list(ranks: Iterable[int], most: int = 4) -> str:
    """Ranks in short form: `0-3, 8`."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    names = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(names[:most] + ["..."] * (len(names) > most))
