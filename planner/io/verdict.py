"""A plan in sentences: whether it fits, with how much to spare, and what limits its step."""

from collections import Counter
from typing import NamedTuple

from shardwright.errors import counted
from shardwright.planner.cost.parts import PART_NAMES
from shardwright.planner.plan import Plan, RankPlan
from shardwright.planner.specs.cluster import SAFE_MARGIN
from shardwright.units import format_milliseconds, format_size


class StepPart(NamedTuple):
    """Predicted seconds of the slowest rank."""

    name: str
    seconds: float  # that the step waits for
    hidden_seconds: float  # more, that pass during dense compute


def step_parts(plan: Plan) -> list[StepPart]:
    rank = plan.slowest
    parts = (
        StepPart(PART_NAMES.get(part, part), seconds, rank.hidden_items.get(part, 0))
        for part, seconds in rank.step_items.items()
    )
    return [part for part in parts if part.seconds or part.hidden_seconds]


def limit_of(plan: Plan) -> StepPart:
    """The part that the step waits for the longest."""
    return max(step_parts(plan), key=lambda part: part.seconds)


def is_tight(plan: Plan) -> bool:
    return any(map(_is_tight, plan.ranks))


def _is_tight(rank: RankPlan) -> bool:
    return rank.free_bytes < max(rank.reserve_bytes, SAFE_MARGIN * rank.memory_bytes)


def headlines(plan: Plan) -> list[str]:
    return [*placement_lines(plan), *memory_lines(plan), step_line(plan)]


def memory_lines(plan: Plan) -> list[str]:
    fullest = plan.fullest
    fit = (
        f"It fits {counted(plan.world_size, 'rank')}: the fullest needs "
        f"{format_size(fullest.peak_bytes)} of {format_size(fullest.memory_bytes)}"
    )
    if plan.accelerated:
        on_host = max(plan.ranks, key=lambda rank: rank.host_fullness)
        fit += (
            f" on its device, and {format_size(on_host.host_bytes)} of "
            f"{format_size(on_host.host_memory_bytes)} on its host"
        )
    headroom = (
        f"Predicted headroom: {format_size(fullest.free_bytes)}, or {1 - fullest.fullness:.0%}"
    )
    if fullest.reserve_bytes:
        relation = "short of" if plan.uses_reserve else "which includes"
        headroom += f", {relation} the reserve of {format_size(fullest.reserve_bytes)}"
    lines = [f"{fit}.", f"{headroom}."]
    if is_tight(plan):
        lines.append(
            "The plan is tight: a peak can be a few percent above its estimate. More ranks or more "
            "memory would make it safe."
        )
    return lines


def step_line(plan: Plan) -> str:
    limit = limit_of(plan)
    line = (
        f"Predicted step: {format_milliseconds(plan.step_seconds)}. Its limit is {limit.name}, "
        f"with {limit.seconds / plan.step_seconds:.0%} of it."
    )
    if plan.lower_bound_seconds:
        bound = format_milliseconds(plan.lower_bound_seconds)
        gap = plan.step_seconds / plan.lower_bound_seconds - 1
        line += f" The lower bound is {bound}: a gap of {gap:.1%}."
    return line


def placement_lines(plan: Plan) -> list[str]:
    kinds = Counter(table.sharding for table in plan.tables)
    owners = {shard.rank for table in plan.tables for shard in table.shards}
    idle = plan.world_size - plan.replicas * len(owners)
    tables = f"Tables: {', '.join(f'{count:,} {kind}' for kind, count in kinds.items())}."
    lines = [f"{tables} Ranks that hold none: {idle:,}." if idle else tables]
    if plan.replicas > 1:
        lines.append(
            f"{plan.replicas:,} replicas of {counted(plan.group_size, 'rank')} each hold all "
            f"tables: rank N holds what rank N mod {plan.group_size} does."
        )
    lines += _cache_lines(plan)
    if most := max(rank.exchange_bytes for rank in plan.ranks):
        lines.append(
            f"A rank sends up to {format_size(most)} of vectors and gradients in the mean step."
        )
    if to_replicas := max(rank.replica_bytes for rank in plan.ranks):
        lines.append(f"To its replicas a rank sends up to {format_size(to_replicas)} a step.")
    return lines


def _cache_lines(plan: Plan) -> list[str]:
    counts = Counter(table.backing for table in plan.tables if table.cache_rows)
    if not counts:
        return []
    sentences = []
    if counts["host"]:
        sentences.append(f"In host memory: {counted(counts['host'], 'table')}.")
    if counts["disk"]:
        most = format_size(max(rank.disk_bytes for rank in plan.ranks))
        sentences.append(f"On disk: {counted(counts['disk'], 'table')}, up to {most} a rank.")
    return [" ".join([*sentences, "Hit rates are predicted for a warm cache."])]
