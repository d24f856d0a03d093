"""A plan as one HTML page: the verdict, the step, each host's memory, and the tables."""

from html import escape

from shardwright.errors import counted
from shardwright.planner.io import verdict
from shardwright.planner.io.markup import Number, bar, grid, page
from shardwright.planner.io.memory_section import memory_section
from shardwright.planner.io.shard_section import shard_section
from shardwright.planner.plan import Plan
from shardwright.units import format_milliseconds, format_size

_TITLE = "Shardwright plan"


def plan_page(plan: Plan, source: str) -> str:
    return page(
        _TITLE,
        _verdict(plan),
        _lines([*verdict.placement_lines(plan), f"Speeds: {source}."]),
        _step_section(plan),
        memory_section(plan),
        shard_section(plan, with_controls=True),
        with_script=True,
    )


def no_fit_page(reasons: str) -> str:
    return page(
        _TITLE,
        f'<div class="verdict failed"><h2>It does not fit</h2><pre>{escape(reasons)}</pre></div>',
    )


def _lines(lines: list[str]) -> str:
    return f"<p>{'<br>'.join(map(escape, lines))}</p>"


def _verdict(plan: Plan) -> str:
    tight = verdict.is_tight(plan)
    fullest = plan.fullest
    hosts = -(-plan.world_size // (plan.ranks_per_host or plan.world_size))
    figures = {
        "predicted headroom": f"{format_size(fullest.free_bytes)} ({1 - fullest.fullness:.0%})",
        "predicted step": format_milliseconds(plan.step_seconds),
        "its limit": verdict.limit_of(plan).name,
    }
    terms = "".join(
        f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items()
    )
    where = f"{counted(plan.world_size, 'rank')} on {counted(hosts, 'host')}"
    return (
        f'<div class="verdict{" tight" if tight else ""}">'
        f"<h2>It fits {where}{', but it is tight' if tight else ''}</h2>"
        f"<dl class=figures>{terms}</dl>"
        f"{_lines([*verdict.memory_lines(plan), verdict.step_line(plan)])}</div>"
    )


def _step_section(plan: Plan) -> str:
    parts = verdict.step_parts(plan)
    scale = max(part.seconds + part.hidden_seconds for part in parts)
    rows: list[list[str | Number]] = []
    for name, seconds, hidden in parts:
        share = seconds / plan.step_seconds
        rows.append(
            [
                name,
                bar(
                    ("waited", seconds / scale, "waited for"),
                    ("overlapped", hidden / scale, "overlapped"),
                ),
                Number(seconds, format_milliseconds(seconds)),
                Number(share, f"{share:.0%}"),
                Number(hidden, format_milliseconds(hidden) if hidden else ""),
            ]
        )
    titles = ["part", "", "time", "share", "more, during dense compute"]
    heading = f"<h2>Predicted step of rank {plan.slowest.rank}, the slowest</h2>"
    return heading + grid(titles, rows, wide=1)
