"""The part of a page that shows each rank's memory, host by host."""

from html import escape
from typing import NamedTuple

from shardwright.planner.cost.memory import item_name
from shardwright.planner.io.cells import rank_list
from shardwright.planner.io.markup import Number, bar, grid
from shardwright.planner.plan import Plan
from shardwright.units import format_milliseconds, format_size

_MOST_RANKS_OPEN = 16  # of more, only the fullest rank's host is unfolded


class _Account(NamedTuple):
    """One memory of one rank."""

    rank: int
    items: dict[str, int]
    peak: int
    limit: int
    measured: int | None
    step_seconds: float | None = None

    @property
    def fullness(self) -> float:
        return self.peak / self.limit


def memory_section(
    plan: Plan, rss: list[int] | None = None, device_peaks: list[int] | None = None
) -> str:
    """Each rank's memories, beside the peaks of its process and its device, if they were run."""
    unmeasured = [None] * len(plan.ranks)
    own_peaks = device_peaks if plan.accelerated else rss
    own = [
        _Account(r.rank, r.items, r.peak_bytes, r.memory_bytes, peak, r.step_seconds)
        for r, peak in zip(plan.ranks, own_peaks or unmeasured, strict=True)
    ]
    per_host = plan.ranks_per_host or plan.world_size
    if not plan.accelerated:
        return _section("Memory", own, per_host)
    behind = [
        _Account(r.rank, r.host_items, r.host_bytes, r.host_memory_bytes, peak)
        for r, peak in zip(plan.ranks, rss or unmeasured, strict=True)
    ]
    return _section("Device memory", own, per_host) + _section(
        "Host memory", behind, per_host, unfolded=False
    )


def _section(title: str, accounts: list[_Account], per_host: int, *, unfolded: bool = True) -> str:
    items = [item for item in accounts[0].items if any(a.items.get(item) for a in accounts)]
    legend = " ".join(
        f'<span><i class="{escape(item)}"></i>{escape(item_name(item))}</span>' for item in items
    )
    scale = max(account.peak for account in accounts)
    fullest = max(accounts, key=lambda account: account.fullness)
    hosts = ""
    for host, first in enumerate(range(0, len(accounts), per_host)):
        members = accounts[first : first + per_host]
        is_open = len(accounts) <= _MOST_RANKS_OPEN or (unfolded and fullest in members)
        hosts += (
            f"<details{' open' if is_open else ''}><summary>{_summary(host, members)}</summary>"
            f"{_ranks(members, items, scale)}</details>"
        )
    return f"<h2>{title}</h2><p class=legend>{legend}</p><div class=scroll>{hosts}</div>"


def _summary(host: int, accounts: list[_Account]) -> str:
    ranks = rank_list(account.rank for account in accounts)
    levels = "".join(f'<i style="--level:{account.fullness:.0%}"></i>' for account in accounts)
    fullest = max(accounts, key=lambda account: account.fullness)
    return (
        f"<b>Host {host}, {'ranks' if len(accounts) > 1 else 'rank'} {ranks}</b>"
        f"<span class=levels>{levels}</span>"
        f"predicted up to {format_size(fullest.peak)}, {fullest.fullness:.0%}"
    )


def _ranks(accounts: list[_Account], items: list[str], scale: int) -> str:
    titles = ["rank", "memory by item", "predicted peak"]
    if accounts[0].measured:
        titles.append("measured (error)")
    titles.append("of its memory")
    if accounts[0].step_seconds is not None:
        titles.append("predicted step")
    rows = []
    for account in accounts:
        sizes = {item: account.items.get(item, 0) for item in items}
        segments = (
            (item, size / scale, f"{item_name(item)}: {format_size(size)}")
            for item, size in sizes.items()
        )
        cells: list[str | Number] = [
            str(account.rank),
            bar(*segments),
            Number(account.peak, format_size(account.peak)),
        ]
        if peak := account.measured:
            cells.append(Number(peak, f"{format_size(peak)} ({account.peak / peak - 1:+.1%})"))
        cells.append(
            Number(account.fullness, f"{account.fullness:.0%} of {format_size(account.limit)}")
        )
        if account.step_seconds is not None:
            cells.append(Number(account.step_seconds, format_milliseconds(account.step_seconds)))
        rows.append(cells)
    return grid(titles, rows, wide=1)
