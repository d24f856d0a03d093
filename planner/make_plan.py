"""Makes a plan for a job, or adopts a given one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from shardwright.errors import NoFitError, ShardwrightError, listing
from shardwright.planner import constraints
from shardwright.planner.cost import host_memory
from shardwright.planner.cost.estimate import estimate
from shardwright.planner.cost.memory import table_bytes
from shardwright.planner.cost.step_time import CostModel
from shardwright.planner.layouts import Layouts
from shardwright.planner.plan import Plan, TablePlan
from shardwright.planner.remedies import fits, no_fit
from shardwright.planner.search.even_memory import evener_solutions
from shardwright.planner.search.solve import solve
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job
from shardwright.planner.spilling import Fits, holding_most, spilled, with_room_to_spare
from shardwright.units import format_size

_WORTH_OF_EVEN_MEMORY = 0.01  # the step may take this share longer for it
_DOUBT_OF_SKEW = 1.25  # the distinct rows of a step are expected from a sample


def find_plan(
    job: Job, cluster: Cluster, model: Callable[[Job, Cluster], CostModel] = CostModel
) -> Plan | None:
    """The fastest plan found that fits, if any. Tables leave a rank's memory only if they must."""
    _refuse_disk(job, cluster)
    _refuse_small_caches(job)
    if not _host_has_room(job, cluster):
        return None
    for candidates in _rounds(job, cluster):
        plans = []
        for variants in candidates:
            hopeful = (variant for variant in variants if _host_has_room(variant, cluster))
            found = (_search(variant, cluster, model) for variant in hopeful)
            if plan := next((p for p in found if p and fits_behind(p, cluster)), None):
                plans.append(plan)
        if plans:
            return min(plans, key=lambda plan: plan.step_seconds)
    return None


def _rounds(job: Job, cluster: Cluster) -> Iterator[list[Iterator[Job]]]:
    """The job as it is, then with tables spilled. A round's candidates compete on speed.

    Each candidate is a series of jobs, of which the first that fits counts.
    """
    if all(table.cache_rows or table.tier is None for table in job.tables):
        yield [_as_it_is(job)]
    variant_fits = partial(fits, prices={})
    if cluster.accelerated:
        others = holding_most(job, cluster, variant_fits), job
        yield [_spilling(other, cluster, variant_fits) for other in others]
    elif cluster.disk or any(table.tier for table in job.tables):
        yield [_spilling(job, cluster, variant_fits)]


def _as_it_is(job: Job) -> Iterator[Job]:
    """The search ignores what lies behind caches, so cached tables also come sharded row-wise."""
    yield job
    striped = _stripe_cached_tables(job)
    if striped != job:
        yield striped


def _spilling(job: Job, cluster: Cluster, fits: Fits) -> Iterator[Job]:
    cached = spilled(job, cluster, fits)
    if cached is None:
        return
    yield cached
    # Spill anew, with the tables that got a cache held to row-wise sharding.
    striped = _stripe_cached_tables(cached)
    tables = tuple(
        replace(table, kinds=striped_table.kinds)
        for table, striped_table in zip(job.tables, striped.tables, strict=True)
    )
    cached = spilled(replace(job, tables=tables), cluster, fits)
    if cached is not None:
        yield cached


def _stripe_cached_tables(job: Job) -> Job:
    """The job with the tables that have a cache spread evenly over the ranks."""
    tables = []
    for table in job.tables:
        if table.cache_rows and "row_wise" in table.kinds and not table.group:
            table = replace(table, kinds=("row_wise",))
        tables.append(table)
    return replace(job, tables=tuple(tables))


def _host_has_room(job: Job, cluster: Cluster) -> bool:
    """False if no placement could fit the hosts' memory. It is quicker than a search."""
    if not cluster.accelerated:
        return True
    on_host = [table for table in job.tables if table.tier == "host"]
    whole = (table_bytes(table) for table in on_host if "row_wise" not in table.kinds)
    most = max([sum(map(table_bytes, on_host)) / cluster.world_size, *whole])
    common = sum(host_memory.common_memory(job, cluster).values())
    return common + most <= cluster.host_memory


def fits_behind(plan: Plan, cluster: Cluster) -> bool:
    """Whether every rank has the host memory and the disk that the plan needs."""
    return all(
        rank.disk_bytes <= cluster.disk and rank.host_bytes <= cluster.host_memory
        for rank in plan.ranks
    )


def _refuse_disk(job: Job, cluster: Cluster) -> None:
    for table in job.tables:
        if table.tier == "disk" and not cluster.disk:
            other = ", or give it backing=host" if cluster.accelerated else ""
            raise ShardwrightError(
                f"table '{table.name}' is to lie on disk: allow that with cluster.disk_per_rank"
                + other
            )


def _refuse_small_caches(job: Job) -> None:
    """Without a table's skew, nothing says how few rows a step may touch."""
    for table in job.tables:
        if table.tier and table.cache_rows and table.skew and table.update:
            touched = table.distinct(job.batch_size * table.pooling)
            if touched > _DOUBT_OF_SKEW * table.cache_rows:
                raise NoFitError(
                    f"the cache of table '{table.name}' holds {table.cache_rows:,} rows, and one "
                    f"step needs about {touched:,.0f}. Raise its cache_rows in "
                    "planner.constraints, or lower train.batch_size."
                )


def _search(job: Job, cluster: Cluster, model: Callable[[Job, Cluster], CostModel]) -> Plan | None:
    costs = model(job, cluster)
    return best_plan(job, cluster, costs, Layouts(job, cluster, costs))


def best_plan(job: Job, cluster: Cluster, costs: CostModel, layouts: Layouts) -> Plan | None:
    """Of the plans within a percent of the fastest found, that with the most even memory."""
    # Caches were sized to leave some memory spare, which the search must not spend on speed.
    limits = [with_room_to_spare(cluster).fillable] if job.cached else []
    for limit in dict.fromkeys([*limits, cluster.fillable]):
        problem = layouts.problem(limit)
        if fastest := solve(problem):
            break
    else:
        return None
    plan = estimate(job, cluster, costs, layouts.tables(fastest.choices))
    slack = _WORTH_OF_EVEN_MEMORY * plan.step_seconds
    # The search adds up all times, and knows nothing of those that a plan hides.
    for solution in reversed(list(evener_solutions(problem, limit, fastest, slack))):
        evener = estimate(job, cluster, costs, layouts.tables(solution.choices))
        if evener.step_seconds <= plan.step_seconds + slack:
            plan = evener
            break
    assert all(rank.peak_bytes <= rank.memory_bytes for rank in plan.ranks)
    bound = fastest.lower_bound - costs.most_hidden_seconds()
    return replace(plan, lower_bound_seconds=min(bound, plan.step_seconds))


def make_plan(job: Job, cluster: Cluster, lighter: Callable[[], Mapping[str, Job]] = dict) -> Plan:
    """As `find_plan_or_tight`, but an error says why none fits, and which `lighter` job does."""
    plan = find_plan_or_tight(job, cluster)
    if plan is None:
        raise no_fit(job, cluster, lighter(), find_plan)
    return plan


def find_plan_or_tight(job: Job, cluster: Cluster) -> Plan | None:
    """As `find_plan`, but where nothing else fits, a plan may use the reserve."""
    plan = find_plan(job, cluster)
    if plan is not None or not cluster.reserve:
        return plan
    plan = find_plan(job, replace(cluster, reserve=0))
    if plan is None:
        return None
    ranks = (replace(r, reserve_bytes=int(r.memory_bytes * cluster.reserve)) for r in plan.ranks)
    return replace(plan, ranks=tuple(ranks))


def with_caches_of(job: Job, tables: Sequence[TablePlan]) -> Job:
    """The job with the caches that a plan gives its tables, which are in the job's order."""
    specs = (
        replace(spec, cache_rows=t.cache_rows, backing=t.backing if t.cache_rows else None)
        for spec, t in zip(job.tables, tables, strict=True)
    )
    return replace(job, tables=tuple(specs))


def adopt_plan(job: Job, cluster: Cluster, given: Plan) -> Plan:
    """`given`, estimated anew, once it is seen to cover the job's tables and to fit."""
    shapes = {table.name: (table.rows, table.dim) for table in job.tables}
    tables = given.for_tables(shapes, cluster.all_ranks, cluster.replicas)
    constraints.check_honoured(job.tables, tables)
    job = with_caches_of(job, tables)
    _refuse_small_caches(job)
    plan = estimate(job, cluster, CostModel(job, cluster), tables)
    disk = max(rank.disk_bytes for rank in plan.ranks)
    if disk > cluster.disk:
        raise NoFitError(
            f"the plan puts {format_size(disk)} on a rank's disk: raise cluster.disk_per_rank"
        )
    host = max(rank.host_bytes for rank in plan.ranks)
    if host > cluster.host_memory:
        raise NoFitError(
            f"the plan needs {format_size(host)} of host memory for a rank, which has "
            f"{format_size(cluster.host_memory)}: raise cluster.host_memory_per_rank"
        )
    worst = max(plan.ranks, key=lambda rank: rank.peak_bytes - rank.memory_bytes)
    if worst.peak_bytes > worst.memory_bytes:
        values = {
            t.name: sum(s.height * s.width for s in t.shards if s.rank == worst.rank)
            for t in tables
        }
        held = [name for name, count in values.items() if count]
        largest = sorted(held, key=lambda name: -values[name])
        raise NoFitError(
            f"the plan does not fit: rank {worst.rank} needs {format_size(worst.peak_bytes)} "
            f"and is {format_size(worst.peak_bytes - worst.memory_bytes)} short. It holds "
            f"{listing(largest) or 'no table'}. Move a shard, or raise cluster.memory_per_rank."
        )
    return plan
