"""Plans for the terminal."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shardwright.errors import counted
from shardwright.planner.alternatives import RunnerUp
from shardwright.planner.cost.memory import item_name
from shardwright.planner.io.cells import cache_column, layout_name, rank_list
from shardwright.planner.io.verdict import headlines, is_tight, limit_of, step_parts
from shardwright.planner.plan import Plan, RankPlan
from shardwright.units import format_milliseconds, format_size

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


def describe(plan: Plan, source: str) -> Group:
    """Each table's placement, each rank's memory, and the step time on hardware from `source`."""
    parts: list[RenderableType] = [_tables(plan), "", _ranks(plan)]
    if len(plan.ranks) > _MOST_RANKS:
        least = format_size(min(rank.peak_bytes for rank in plan.ranks))
        parts.append(
            f"These are the fullest of {len(plan.ranks):,} ranks; the least peak is {least}."
        )
    first = plan.fullest
    parts.append(
        f"Each peak is predicted, and includes: {_common(first.items, _USUAL_ITEMS | _RARE_ITEMS)}."
    )
    if plan.accelerated:
        included = _common(first.host_items, _HOST_ITEMS)
        parts += ["", _hosts(plan), f"Each host peak includes: {included}."]
    parts += ["", _step(plan), "", *headlines(plan), Text(f"Speeds: {source}.")]
    return Group(*parts)


def _common(items: Mapping[str, int], in_columns: Mapping[str, str]) -> str:
    """The items that all ranks have alike."""
    return ", ".join(
        f"{item_name(item)} {format_size(size)}"
        for item, size in items.items()
        if size and item not in in_columns
    )


def explain(plan: Plan, name: str, others: Sequence[RunnerUp]) -> Group:
    """A table's layout beside its runners-up."""
    titles = ("sharding", "ranks", "step", "change", "fullest", "limit")
    grid = _grid(*titles, text=("sharding", "ranks", "limit"))
    for each in (plan, *(other.plan for other in others if other.plan)):
        table = each.table(name)
        change = f"{each.step_seconds / plan.step_seconds - 1:+.1%}"
        grid.add_row(
            layout_name(table),
            rank_list((shard.rank for shard in table.shards), most=2),
            format_milliseconds(each.step_seconds),
            "chosen" if each is plan else change,
            format_size(each.fullest.peak_bytes),
            limit_of(each).name,
        )
    heading = f"Predicted for each sharding of '{_printable(name)}', with all tables placed anew:"
    obstacles = (f"Not {other.kind}: {other.obstacle}." for other in others if not other.plan)
    return Group(Text(heading), grid, *obstacles)


class SweepRow(NamedTuple):
    world_size: int
    replicas: int
    batch_size: int
    plan: Plan | None  # None if none fits

    @property
    def rate(self) -> float:
        """Samples a second."""
        return self.batch_size / self.plan.step_seconds if self.plan else 0


def compare(rows: Sequence[SweepRow], source: str) -> Group:
    """Efficiency is a rank's samples a second, over those on the fewest ranks that fit."""
    accelerated = any(row.plan and row.plan.accelerated for row in rows)
    host_title = ["host"] if accelerated else []
    titles = ("ranks", "mesh", "batch", "peak", "full", *host_title, "step", "samples/s")
    grid = _grid(*titles, "efficiency", "limit", text=("mesh", "limit"))
    fewest = min((row for row in rows if row.plan), key=lambda row: row.world_size, default=None)
    for row in rows:
        size, replicas, batch_size, plan = row
        cells = [f"{size:,}", f"{replicas}x{size // replicas}", f"{batch_size:,}"]
        if plan is None or fewest is None:
            grid.add_row(*cells, *[""] * (len(titles) - 2), "does not fit")
            continue
        cells += [format_size(plan.fullest.peak_bytes), f"{plan.fullest.fullness:.0%}"]
        if is_tight(plan):
            cells[-1] += "!"
        if accelerated:
            cells.append(format_size(max(rank.host_bytes for rank in plan.ranks)))
        efficiency = row.rate / size / (fewest.rate / fewest.world_size)
        cells += [format_milliseconds(plan.step_seconds), f"{row.rate:,.0f}", f"{efficiency:.0%}"]
        grid.add_row(*cells, limit_of(plan).name)
    notes = ["All figures are predicted. A mesh is replicas x the ranks that share the tables."]
    if fewest is not None:
        notes.append(
            f"Efficiency is a rank's samples/s over those on {counted(fewest.world_size, 'rank')}."
        )
    if any(row.plan and is_tight(row.plan) for row in rows):
        notes.append("! marks a tight plan.")
    return Group(grid, "", *notes, Text(f"Speeds: {source}."))


def _step(plan: Plan) -> Table:
    parts = step_parts(plan)
    parts = [part._replace(hidden_seconds=round(part.hidden_seconds, 5)) for part in parts]
    overlaps = any(part.hidden_seconds for part in parts)
    title = f"predicted step of rank {plan.slowest.rank}"
    hidden_title = ["more, during dense compute"] if overlaps else []
    grid = _grid(title, "time", "share", *hidden_title, text=(title,))
    for name, seconds, hidden in parts:
        cells = [name, format_milliseconds(seconds), _bar(seconds / plan.step_seconds)]
        grid.add_row(*cells, *([format_milliseconds(hidden)] if hidden else []))
    return grid


def _printable(name: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in name)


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
        cells = [f"{table.rows:,}", str(table.dim), layout_name(table), ranks]
        if caches:
            cells.append(cache_cells.get(table.name, ""))
        grid.add_row(Text(_printable(table.name)), *cells)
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
    for rank in _fullest(plan, lambda rank: rank.fullness):
        sizes = [sum(rank.items[item] for item in items) for items in columns.values()]
        cells = map(format_size, (*sizes, rank.peak_bytes))
        grid.add_row(str(rank.rank), *cells, _bar(rank.fullness))
    return grid


def _hosts(plan: Plan) -> Table:
    used = [item for item in _HOST_ITEMS if any(rank.host_items[item] for rank in plan.ranks)]
    grid = _grid("rank", *(_HOST_ITEMS[item] for item in used), "host peak", "of host memory")
    for rank in _fullest(plan, lambda rank: rank.host_fullness):
        cells = map(format_size, (*(rank.host_items[item] for item in used), rank.host_bytes))
        grid.add_row(str(rank.rank), *cells, _bar(rank.host_fullness))
    return grid


def _fullest(plan: Plan, fullness: Callable[[RankPlan], float]) -> list[RankPlan]:
    """As many ranks as are shown, in order."""
    fullest = sorted(plan.ranks, key=fullness, reverse=True)[:_MOST_RANKS]
    return sorted(fullest, key=lambda rank: rank.rank)


def _bar(fullness: float) -> str:
    filled = max(1, round(_BAR_WIDTH * fullness))
    return f"{'█' * filled}{'░' * (_BAR_WIDTH - filled)} {fullness:4.0%}"
