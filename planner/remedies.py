"""When nothing fits: by how much, because of what, and what would. Each remedy has been planned."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from shardwright.errors import NoFitError, counted, listing
from shardwright.planner.cost import host_memory, memory
from shardwright.planner.cost.account import account_of
from shardwright.planner.cost.step_time import CostModel
from shardwright.planner.layouts import Layouts, Prices
from shardwright.planner.plan import Plan
from shardwright.planner.search.solve import solve
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import MAX_RANKS, Job
from shardwright.planner.spilling import Fits, with_least_caches
from shardwright.units import GIB, MIB, format_size

FindPlan = Callable[[Job, Cluster], Plan | None]

_UNLIMITED = 2**80
_HOST_TRIES = 3


class _Needs(NamedTuple):
    """Bytes for each rank with which a job would fit. 0 means that no amount of that kind helps."""

    memory: int
    host_memory: int
    disk: int


def fits(job: Job, cluster: Cluster, prices: Prices | None = None) -> bool:
    problem = Layouts(job, cluster, CostModel(job, cluster), prices).problem()
    return solve(problem, any_will_do=True) is not None


def smallest_world_size(
    at: Callable[[int], tuple[Job, Cluster]], enough: Fits = fits
) -> int | None:
    """A shard group's size that fits where the next smaller does not. `at` describes each size.

    Beyond one host, all ranks together fill whole hosts.
    """
    job, cluster = at(1)
    replicas = cluster.replicas
    most = MAX_RANKS // replicas
    room = max(cluster.memory) + cluster.host_memory + cluster.disk
    least = max(job.least_ranks, math.ceil(sum(_table_bytes(job).values()) / room))
    size = _first_that_holds(lambda size: enough(*at(size)), least, most)
    if size is None:
        return None
    per_host = at(size)[1].host_ranks
    unit = math.lcm(per_host, replicas) // replicas
    if size % unit == 0:
        return size
    units = _first_that_holds(lambda n: enough(*at(n * unit)), -(-size // unit), most // unit)
    return units and units * unit


def smallest_memory(job: Job, cluster: Cluster) -> int:
    """Bytes a rank that fit, in whole MiB, where a thousandth less does not."""
    layouts = Layouts(job, cluster, CostModel(job, cluster))
    ranks = cluster.world_size
    in_memory = replace(job, tables=tuple(t for t in job.tables if t.cache_rows is None))
    common = sum(account_of(cluster).common_memory(job, cluster).values())
    least = sum(_table_bytes(in_memory).values()) // ranks + common
    step = MIB * max(1, least // MIB // 1000)

    def enough(steps: int) -> bool:
        fillable = _with_memory(cluster, steps * step).fillable
        return solve(layouts.problem(fillable), any_will_do=True) is not None

    step_count = _first_that_holds(enough, max(1, least // step), 2**80)
    assert step_count is not None
    return step_count * step


def _first_that_holds(holds: Callable[[int], bool], least: int, most: int) -> int | None:
    """The first value from `least` to `most` that `holds`. Gallops up, then bisects."""
    below = least - 1
    above = least
    stride = max(1, least // 32)
    while above > most or not holds(above):
        if above >= most:
            return None
        below = above
        above = min(above + stride, most)
        stride *= 3
    while above - below > 1:
        middle = (below + above) // 2
        if holds(middle):
            above = middle
        else:
            below = middle
    return above


def no_fit(
    job: Job, cluster: Cluster, lighter: Mapping[str, Job], find_plan: FindPlan
) -> NoFitError:
    """The error for a job that does not fit. `lighter` maps an override to the job it gives."""
    disk = _least_disk(job, cluster, find_plan)
    host = _least_host_memory(job, cluster, find_plan)
    if disk and cluster.disk and not host:
        return NoFitError(
            f"no plan fits {format_size(cluster.disk)} of disk a rank. This does: "
            f"cluster.disk_per_rank={disk // MIB}MiB"
        )

    def holds(job: Job, cluster: Cluster) -> bool:
        if cluster.accelerated:
            return find_plan(job, cluster) is not None
        return fits(_without_spilling(job, cluster), cluster)

    needs = _Needs(_least_memory(job, cluster, holds), host, disk)
    ranks = _describe_ranks(cluster)
    lines = [f"no plan fits {ranks}: {_describe_shortfall(job, cluster, needs)}."]
    lines += _describe_sizes(job, cluster, on_host=host > 0)
    if remedies := _remedies(job, cluster, needs, lighter, holds):
        lines += ["Each of these fits:", *(f"  {remedy}" for remedy in remedies)]
    return NoFitError("\n".join(lines))


def _remedies(
    job: Job, cluster: Cluster, needs: _Needs, lighter: Mapping[str, Job], holds: Fits
) -> list[str]:
    """Overrides, each of which is enough by itself."""
    remedies = []
    if not cluster.accelerated or holds(job, _with_memory(cluster, needs.memory)):
        remedies.append(f"cluster.memory_per_rank={needs.memory // MIB}MiB")
    if more := smallest_world_size(lambda ranks: (job, cluster.resized(ranks)), holds):
        remedy = f"cluster.world_size={more * cluster.replicas}"
        remedy += f" cluster.memory_per_rank={_exact_size(min(cluster.memory))}"
        if cluster.accelerated:
            remedy += f" cluster.host_memory_per_rank={_exact_size(cluster.host_memory)}"
        remedies.append(remedy)
    remedies += [change for change, other in lighter.items() if holds(other, cluster)]
    if fewer := _most_replicas(job, cluster, holds):
        remedies.append(f"cluster.replicas={fewer}")
    if needs.host_memory:
        remedies.append(f"cluster.host_memory_per_rank={needs.host_memory // MIB}MiB")
    if needs.disk:
        remedies.append(f"cluster.disk_per_rank={needs.disk // MIB}MiB")
    return remedies


def _describe_ranks(cluster: Cluster) -> str:
    """As in `8 ranks of 16.0 GiB, in 2 replicas`."""
    text = f"{counted(cluster.all_ranks, 'rank')} of {format_size(min(cluster.memory))}"
    if max(cluster.memory) > min(cluster.memory):
        text += f" to {format_size(max(cluster.memory))}"
    if cluster.accelerated:
        text += f", each with {format_size(cluster.host_memory)} of host memory"
    if cluster.replicas > 1:
        text += f", in {cluster.replicas} replicas"
    return text


def _describe_shortfall(job: Job, cluster: Cluster, needs: _Needs) -> str:
    if needs.host_memory:
        missing = needs.host_memory - cluster.host_memory
        return f"a rank is {format_size(missing)} of host memory short"
    available = min(cluster.memory)
    if max(cluster.memory) > available:
        on_smallest = sum(_common_items(job, cluster).values()) - available
        over_all = cluster.world_size * needs.memory - sum(cluster.memory)
        text = f"they are about {format_size(max(on_smallest, over_all, 1))} short"
    else:
        text = f"a rank is {format_size(max(needs.memory - available, 1))} short"
    if cluster.reserve:
        text += f", with a reserve of {cluster.reserve:.0%}"
    return text


def _describe_sizes(job: Job, cluster: Cluster, *, on_host: bool) -> list[str]:
    """A line on the largest tables, and one on the largest of what else a rank holds."""
    tables = _table_bytes(job)
    common = host_memory.common_memory(job, cluster) if on_host else _common_items(job, cluster)
    items = {memory.item_name(item): size for item, size in common.items() if size >= MIB}
    return [
        f"Tables take {format_size(sum(tables.values()))} with their optimizer state: "
        f"{_list_largest(tables)}.",
        f"Every rank also needs{' on its host' if on_host else ''}: {_list_largest(items)}.",
    ]


def _list_largest(sizes: Mapping[str, int]) -> str:
    names = sorted(sizes, key=lambda name: -sizes[name])
    return listing(f"{name} {format_size(sizes[name])}" for name in names)


def _common_items(job: Job, cluster: Cluster) -> dict[str, int]:
    """The bytes that every rank needs of its own memory, by item."""
    account = account_of(cluster)
    return account.items(Counter(account.common_memory(job, cluster)), source_bytes=0)


def _least_memory(job: Job, cluster: Cluster, holds: Fits) -> int:
    """Bytes for each rank, in whole MiB, with which the job fits."""
    if cluster.accelerated:  # small caches will do, if there is room behind them
        least = smallest_memory(with_least_caches(job, cluster), cluster)
        if least > min(cluster.memory) and holds(job, _with_memory(cluster, least)):
            return least
    return smallest_memory(_without_spilling(job, cluster), cluster)


def _most_replicas(job: Job, cluster: Cluster, holds: Fits) -> int | None:
    """The most replicas, fewer than now, in which the same ranks hold the job."""
    all_ranks = replace(cluster, memory=cluster.memory * cluster.replicas, replicas=1)
    for replicas in range(cluster.replicas - 1, 0, -1):
        divides = cluster.all_ranks % replicas == 0
        if divides and holds(replace(job, replicas=replicas), all_ranks.in_replicas(replicas)):
            return replicas
    return None


def _least_disk(job: Job, cluster: Cluster, find_plan: FindPlan) -> int:
    """Bytes of disk for each rank, in whole MiB, with which the job fits. 0 if none help."""
    plan = find_plan(job, replace(cluster, disk=_UNLIMITED))
    return _whole_mib(max(rank.disk_bytes for rank in plan.ranks)) if plan else 0


def _least_host_memory(job: Job, cluster: Cluster, find_plan: FindPlan) -> int:
    """As `_least_disk`. The fastest plan may need more than another, so a few are tried."""
    if not cluster.accelerated:
        return 0
    least = 0
    limit = _UNLIMITED
    for _ in range(_HOST_TRIES):
        plan = find_plan(job, replace(cluster, host_memory=limit))
        if plan is None:
            break
        size = _whole_mib(max(rank.host_bytes for rank in plan.ranks))
        if size <= cluster.host_memory or not find_plan(job, replace(cluster, host_memory=size)):
            break
        least = size
        limit = size - MIB
    return least


def _without_spilling(job: Job, cluster: Cluster) -> Job:
    """The job with caches only where constraints demand them, and those small."""
    tables = (replace(table, backing=table.tier or "device") for table in job.tables)
    return with_least_caches(replace(job, tables=tuple(tables)), cluster)


def _with_memory(cluster: Cluster, size: int) -> Cluster:
    return replace(cluster, memory=(size,) * cluster.world_size)


def _whole_mib(size: int) -> int:
    return -(-size // MIB) * MIB


def _table_bytes(job: Job) -> dict[str, int]:
    return {table.name: memory.table_bytes(table) for table in job.tables}


def _exact_size(size: int) -> str:
    for unit, factor in (("GiB", GIB), ("GB", 10**9), ("MiB", MIB), ("MB", 10**6)):
        if size % factor == 0:
            return f"{size // factor}{unit}"
    return str(size)
