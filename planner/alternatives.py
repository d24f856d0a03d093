"""Other plans to hold a plan against: with one table laid out otherwise, or on other meshes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from shardwright.errors import ShardwrightError, suggest
from shardwright.planner.cost.step_time import CostModel
from shardwright.planner.layouts import Layouts
from shardwright.planner.make_plan import best_plan, fits_behind, with_caches_of
from shardwright.planner.plan import Plan
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import KINDS, Job, Kind, TableSpec


class RunnerUp(NamedTuple):
    """The best plan in which a table is of `kind`, or else the `obstacle` to one."""

    kind: Kind
    plan: Plan | None = None
    obstacle: str = ""


def runners_up(job: Job, cluster: Cluster, plan: Plan, name: str) -> list[RunnerUp]:
    """For each kind that `plan` does not give the table, the fastest first.

    All other tables are placed anew each time. Caches keep the sizes that they have in `plan`.
    """
    job = with_caches_of(job, plan.tables)
    specs = {table.name: table for table in job.tables}
    if name not in specs:
        raise ShardwrightError(f"planner.explain: '{name}' is no table. {suggest(name, specs)}")
    if plan.uses_reserve:
        cluster = replace(cluster, reserve=0)
    costs = CostModel(job, cluster)
    layouts = Layouts(job, cluster, costs)
    others = []
    for kind in KINDS:
        if kind == plan.table(name).sharding:
            continue
        allowed = [layout for layout in layouts.of_table(name) if layout.kind == kind]
        if not allowed:
            others.append(RunnerUp(kind, obstacle=_obstacle(specs[name], kind, cluster)))
        elif not (other := best_plan(job, cluster, costs, layouts.narrowed(name, allowed))):
            others.append(RunnerUp(kind, obstacle="does not fit"))
        elif not fits_behind(other, cluster):
            others.append(RunnerUp(kind, obstacle="does not fit a rank's host memory or disk"))
        else:
            others.append(RunnerUp(kind, other))
    return sorted(others, key=lambda each: each.plan.step_seconds if each.plan else float("inf"))


def _obstacle(table: TableSpec, kind: Kind, cluster: Cluster) -> str:
    """Why the planner has priced no layout of this kind."""
    if kind not in table.kinds:
        return "the settings rule it out"
    if table.group:
        return "its group lies on one rank"
    if kind not in table.open_kinds:
        return "a dynamic or cached table keeps its rows whole, and in one place"
    if cluster.world_size == 1:
        return "the same, on one rank"
    if kind == "replicated":
        if table.ranks:
            return "it is pinned to some ranks"
        return "on a GPU, copies of so many rows would wait for the host in each step"
    return "too few ranks, rows or columns"


def replica_counts(cluster: Cluster) -> Iterator[int]:
    """2, 4, 8 and so on, while a shard group has several ranks and, of many hosts, whole ones."""
    ranks = cluster.all_ranks
    unit = cluster.ranks_per_host if ranks > cluster.ranks_per_host else 1
    replicas = 2
    while ranks % (replicas * unit) == 0 and ranks > replicas:
        yield replicas
        replicas *= 2
