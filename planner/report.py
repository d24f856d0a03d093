"""A plan as terminal tables."""

from collections.abc import Iterable

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from shardwright.planner.memory import ITEMS
from shardwright.planner.plan import Plan
from shardwright.planner.sizes import format_size


def describe(plan: Plan) -> Group:
    """Each table's placement, then each rank's memory."""
    tables = Table("table", "rows", "dim", "sharding", "ranks", box=box.SIMPLE_HEAD)
    for table in plan.tables:
        ranks = rank_list(shard.rank for shard in table.shards)
        tables.add_row(Text(table.name), f"{table.rows:,}", str(table.dim), table.sharding, ranks)
    memory = Table("memory", *(f"rank {r.rank}" for r in plan.ranks), box=box.SIMPLE_HEAD)
    for item in ITEMS:
        memory.add_row(item.replace("_", " "), *(format_size(r.items[item]) for r in plan.ranks))
    memory.add_row("peak", *(format_size(r.peak_bytes) for r in plan.ranks), style="bold")
    memory.add_row("allowed", *(format_size(r.memory_bytes) for r in plan.ranks))
    return Group(tables, memory)


def rank_list(ranks: Iterable[int]) -> str:
    """Ranks in short form: `0-3, 8`."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
