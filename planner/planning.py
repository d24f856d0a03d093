"""Makes a plan for a job, or adopts a given one."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from shardwright.planner import constraints
from shardwright.planner.cluster import Cluster
from shardwright.planner.cost import CostModel
from shardwright.planner.errors import ShardwrightError, listing
from shardwright.planner.estimate import estimate
from shardwright.planner.job import Job
from shardwright.planner.layouts import Layouts
from shardwright.planner.plan import Plan
from shardwright.planner.remedies import no_fit
from shardwright.planner.search.solve import solve
from shardwright.planner.sizes import format_size


def find_plan(
    job: Job, cluster: Cluster, model: Callable[[Job, Cluster], CostModel] = CostModel
) -> Plan | None:
    """The fastest plan found that fits, if any."""
    costs = model(job, cluster)
    layouts = Layouts(job, cluster, costs)
    solution = solve(layouts.problem())
    if solution is None:
        return None
    plan = estimate(job, cluster, costs, layouts.tables(solution.choices))
    assert all(rank.peak_bytes <= rank.memory_bytes for rank in plan.ranks)
    return replace(plan, lower_bound_seconds=min(solution.lower_bound, plan.step_seconds))


def make_plan(job: Job, cluster: Cluster, lighter: Callable[[], Mapping[str, Job]] = dict) -> Plan:
    """As `find_plan`, but an error says why nothing fits, and which `lighter` job would."""
    plan = find_plan(job, cluster)
    if plan is None:
        raise no_fit(job, cluster, lighter())
    return plan


def adopt_plan(job: Job, cluster: Cluster, given: Plan) -> Plan:
    """`given`, estimated anew, once it is seen to cover the job's tables and to fit."""
    tables = given.for_tables({t.name: (t.rows, t.dim) for t in job.tables}, cluster.world_size)
    constraints.check_honoured(job.tables, tables)
    plan = estimate(job, cluster, CostModel(job, cluster), tables)
    worst = max(plan.ranks, key=lambda rank: rank.peak_bytes - rank.memory_bytes)
    if worst.peak_bytes > worst.memory_bytes:
        values = {
            t.name: sum(s.height * s.width for s in t.shards if s.rank == worst.rank)
            for t in tables
        }
        largest = sorted(filter(values.__getitem__, values), key=lambda name: -values[name])
        raise ShardwrightError(
            f"the plan does not fit: rank {worst.rank} needs {format_size(worst.peak_bytes)} "
            f"and is {format_size(worst.peak_bytes - worst.memory_bytes)} short. It holds "
            f"{listing(largest) or 'no table'}. Move a shard, or raise cluster.memory_per_rank."
        )
    return plan
