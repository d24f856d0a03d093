"""The part of a page that shows each table's size and shards."""

from html import escape

from shardwright.planner.io.cells import cache_column, layout_name, rank_list
from shardwright.planner.io.markup import Number, grid
from shardwright.planner.plan import Plan, ShardPlan, TablePlan
from shardwright.units import format_size

_LABELLED_SHARE = 1 / 16  # a narrower shard has no room for its rank's number
_MOST_DRAWN = 16  # shards of one table

# page.js shows these, and finds them by their ids.
_CONTROLS = (
    "<p id=controls hidden>"
    "<label>Name or sharding <input id=words type=search></label> "
    "<label>On rank <input id=rank type=number min=0></label> "
    "<output id=count></output> <button id=all>Show all</button></p>"
)


def shard_section(plan: Plan, *, with_controls: bool = False) -> str:
    """The largest table comes first."""
    caches = cache_column(plan)
    has_sizes = all(table.size_bytes for table in plan.tables)  # older plans have none
    size_title = ["size"] if has_sizes else []
    titles = ["table", *size_title, "rows", "dim", "sharding", "ranks", "shards"]
    wide = len(titles) - 1
    if caches:
        cache_title, cache_cells = caches
        titles.append(cache_title)
    rows = []
    for table in sorted(plan.tables, key=lambda table: -(table.size_bytes or 0)):
        size = table.size_bytes or 0
        ranks = [shard.rank for shard in table.shards]
        all_ranks = rank_list(ranks, most=len(ranks))
        cells: list[str | Number] = [
            f"<span class=name>{escape(table.name)}</span>",
            *([Number(size, format_size(size))] if has_sizes else []),
            Number(table.rows, f"{table.rows:,}"),
            Number(table.dim, str(table.dim)),
            f"<span class=kind>{layout_name(table)}</span>",
            f'<span class=ranks title="{all_ranks}">{rank_list(ranks)}</span>',
            f"<div class=map>{_shards(table)}</div>",
        ]
        if caches:
            cells.append(cache_cells.get(table.name, ""))
        rows.append(cells)
    note = "A table's rows run across, and its columns down. Each colour and number is a rank."
    if has_sizes:
        note += " A size is of one copy, with its optimizer state."
    controls = _CONTROLS if with_controls else ""
    return (
        f"<h2>Shard map</h2><p>{note}</p>{controls}<div id=tables>{grid(titles, rows, wide)}</div>"
    )


def _shards(table: TablePlan) -> str:
    if table.sharding == "replicated":
        return "<b class=copies>a copy on every rank</b>"
    if len(table.shards) > _MOST_DRAWN:
        return f"<b class=many>{len(table.shards):,} shards</b>"
    return "".join(_shard(table, shard) for shard in table.shards)


def _shard(table: TablePlan, shard: ShardPlan) -> str:
    across = shard.height / table.rows
    down = shard.width / table.dim
    style = (
        f"left:{shard.rows[0] / table.rows:.2%};top:{shard.columns[0] / table.dim:.2%};"
        f"width:{across:.2%};height:{down:.2%};"
        f"background:hsl({shard.rank * 137.5 % 360 + 210:.0f} 55% 72%)"
    )
    top, bottom = shard.rows
    left, right = shard.columns
    hint = f"rank {shard.rank}: rows [{top:,}, {bottom:,}), columns [{left}, {right})"
    label = shard.rank if across >= _LABELLED_SHARE and down > 0.3 else ""
    return f'<b style="{style}" title="{hint}">{label}</b>'
