"""A plan as one HTML page, with no script and nothing to fetch."""

from html import escape
from importlib import resources

from shardwright.planner.cost.memory import ITEMS
from shardwright.planner.io.terminal import (
    cache_note,
    headlines,
    layout_name,
    milliseconds,
    rank_list,
)
from shardwright.planner.plan import Plan, ShardPlan, TablePlan
from shardwright.units import format_size

_LABELLED_SHARE = 1 / 16  # a narrower shard has no room for its rank's number


def plan_page(plan: Plan, source: str) -> str:
    lines = "<br>".join(map(escape, [*headlines(plan), f"Speeds: {source}."]))
    return page("Shardwright plan", f"<p>{lines}</p>", memory_section(plan), shard_section(plan))


def page(title: str, *sections: str) -> str:
    """A document around sections that are HTML already."""
    style = resources.files("shardwright.planner.io").joinpath("page.css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{style}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{chr(10).join(sections)}\n</body></html>\n"
    )


def grid(titles: list[str], rows: list[list[str]], wide: int | None = None) -> str:
    """A table of cells that are HTML already. Column `wide` takes the spare width."""

    def line(tag: str, cells: list[str]) -> str:
        html = ""
        for column, cell in enumerate(cells):
            attribute = " class=wide" if column == wide else ""
            html += f"<{tag}{attribute}>{cell}</{tag}>"
        return f"<tr>{html}</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f"<div class=scroll><table>{line('th', titles)}{body}</table></div>"


def memory_section(plan: Plan, measured: list[int] | None = None) -> str:
    legend = " ".join(
        f'<span><i class="{item}"></i>{item.replace("_", " ")}</span>' for item in ITEMS
    )
    scale = max(rank.peak_bytes for rank in plan.ranks)
    rows = []
    for rank in plan.ranks:
        bar = "".join(
            f'<i class="{item}" style="width:{rank.items.get(item, 0) / scale:.2%}" '
            f'title="{item.replace("_", " ")}: {format_size(rank.items.get(item, 0))}"></i>'
            for item in ITEMS
        )
        share = f"{rank.peak_bytes / rank.memory_bytes:.0%} of {format_size(rank.memory_bytes)}"
        cells = [str(rank.rank), f"<div class=bar>{bar}</div>", format_size(rank.peak_bytes)]
        if measured:
            peak = measured[rank.rank]
            cells.append(f"{format_size(peak)} ({rank.peak_bytes / peak - 1:+.1%})")
        rows.append([*cells, share, milliseconds(rank.step_seconds)])
    titles = ["rank", "memory by item", "estimated peak"]
    if measured:
        titles.append("measured (error)")
    titles += ["of its memory", "step"]
    return f"<h2>Memory</h2><p class=legend>{legend}</p>{grid(titles, rows, wide=1)}"


def shard_section(plan: Plan) -> str:
    cached = any(table.cache_rows for table in plan.tables)
    titles = ["table", "rows", "dim", "sharding", "shards", "ranks"]
    if cached:
        titles.append("on disk, with a cache of")
    rows = []
    for table in plan.tables:
        cells = [
            escape(table.name),
            f"{table.rows:,}",
            str(table.dim),
            layout_name(table),
            f"<div class=map>{_shards(table)}</div>",
            rank_list(shard.rank for shard in table.shards),
        ]
        if cached:
            cells.append(cache_note(table))
        rows.append(cells)
    note = "A table's rows run across, and its columns down. Each colour and number is a rank."
    return f"<h2>Shard map</h2><p>{note}</p>{grid(titles, rows, wide=4)}"


def _shards(table: TablePlan) -> str:
    if table.sharding == "replicated":
        return "<b class=copies>a copy on every rank</b>"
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
