"""A plan as one HTML page, with no script and nothing to fetch."""

from html import escape
from importlib import resources
from typing import NamedTuple

from shardwright.planner.cost.memory import item_name
from shardwright.planner.io.terminal import (
    cache_column,
    headlines,
    layout_name,
    milliseconds,
    rank_list,
)
from shardwright.planner.plan import Plan, ShardPlan, TablePlan
from shardwright.units import format_size

_LABELLED_SHARE = 1 / 16  # a narrower shard has no room for its rank's number


class _Account(NamedTuple):
    """One memory of one rank."""

    items: dict[str, int]
    peak: int
    limit: int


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


def memory_section(
    plan: Plan, rss: list[int] | None = None, device_peaks: list[int] | None = None
) -> str:
    """Each rank's memories, beside the peaks of its process and its device, if they were run."""
    own = [_Account(rank.items, rank.peak_bytes, rank.memory_bytes) for rank in plan.ranks]
    steps = [milliseconds(rank.step_seconds) for rank in plan.ranks]
    if not plan.accelerated:
        return _accounts("Memory", own, rss, steps)
    hosts = [_Account(r.host_items, r.host_bytes, r.host_memory_bytes) for r in plan.ranks]
    device = _accounts("Device memory", own, device_peaks, steps)
    return device + _accounts("Host memory", hosts, rss, steps=None)


def _accounts(
    title: str, accounts: list[_Account], measured: list[int] | None, steps: list[str] | None
) -> str:
    """A bar for each rank. All three lists are by rank."""
    items = [item for item in accounts[0].items if any(a.items.get(item) for a in accounts)]
    legend = " ".join(
        f'<span><i class="{escape(item)}"></i>{escape(item_name(item))}</span>' for item in items
    )
    scale = max(account.peak for account in accounts)
    rows = []
    for rank, account in enumerate(accounts):
        bar = "".join(_segment(item, account.items.get(item, 0), scale) for item in items)
        cells = [str(rank), f"<div class=bar>{bar}</div>", format_size(account.peak)]
        if measured:
            peak = measured[rank]
            cells.append(f"{format_size(peak)} ({account.peak / peak - 1:+.1%})")
        cells.append(f"{account.peak / account.limit:.0%} of {format_size(account.limit)}")
        if steps:
            cells.append(steps[rank])
        rows.append(cells)
    titles = ["rank", "memory by item", "estimated peak"]
    if measured:
        titles.append("measured (error)")
    titles.append("of its memory")
    if steps:
        titles.append("step")
    return f"<h2>{title}</h2><p class=legend>{legend}</p>{grid(titles, rows, wide=1)}"


def _segment(item: str, size: int, scale: int) -> str:
    return (
        f'<i class="{escape(item)}" style="width:{size / scale:.2%}" '
        f'title="{escape(item_name(item))}: {format_size(size)}"></i>'
    )


def shard_section(plan: Plan) -> str:
    caches = cache_column(plan)
    titles = ["table", "rows", "dim", "sharding", "shards", "ranks"]
    if caches:
        cache_title, cache_cells = caches
        titles.append(cache_title)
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
        if caches:
            cells.append(cache_cells.get(table.name, ""))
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
