"""Say what each rank will hold, without starting any."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console, Group, RenderableType

from shardwright.conf.schema import Config
from shardwright.errors import NoFitError, ShardwrightError
from shardwright.launch.multirun import run_or_sweep
from shardwright.planner.alternatives import replica_counts, runners_up
from shardwright.planner.io.plan_page import no_fit_page, plan_page
from shardwright.planner.io.terminal import SweepRow, compare, describe, explain
from shardwright.planner.make_plan import find_plan_or_tight
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.job import describe_job
from shardwright.trainer.planning import describe_cluster, plan_for, world_size_of
from shardwright.trainer.tasks.spec import TaskSpec

_SWEEP_WIDTH = 120  # of output to a file or a pipe, so that a row stays one line


def main(argv: Sequence[str]) -> int:
    return run_or_sweep("plan", __doc__, argv, _show_plan)


def _show_plan(config: Config) -> int:
    spec = load_task_spec(config)
    if isinstance(config.cluster.world_size, tuple):
        _sweep(config, spec, config.cluster.world_size)
        return 0
    try:
        cluster = describe_cluster(config, world_size_of(config, lambda: spec))
        plan = plan_for(config, spec, cluster)
    except NoFitError as error:
        if config.output == "html":
            _write(no_fit_page(str(error)))
        raise
    source = cluster.hardware.source
    if config.output != "text":
        _write(plan.to_json() if config.output == "json" else plan_page(plan, source))
        return 0
    parts: list[RenderableType] = [describe(plan, source)]
    if name := config.planner.explain:
        job = describe_job(config, spec, cluster.all_ranks)
        parts += ["", explain(plan, name, runners_up(job, cluster, plan, name))]
    Console(highlight=False).print(Group(*parts))
    return 0


def _write(text: str) -> None:
    sys.stdout.write(text.encode("ascii", "xmlcharrefreplace").decode())


def _sweep(config: Config, spec: TaskSpec, sizes: tuple[int, ...]) -> None:
    if config.output == "html" or config.planner.plan:
        raise ShardwrightError("output=html and planner.plan take one world size, not several")
    rows = []
    for size in dict.fromkeys(sizes):
        rows.append(_sweep_row(config, spec, size, config.cluster.replicas))
        if config.output == "text" and _may_try_meshes(config):
            for replicas in replica_counts(describe_cluster(config, size)):
                last = rows[-1].plan
                if last is None or any(table.cache_rows for table in last.tables):
                    break  # memory is short already, and a smaller shard group has less
                rows.append(_sweep_row(config, spec, size, replicas))
    if config.output == "text":
        source = describe_cluster(config, sizes[0]).hardware.source
        console = Console(highlight=False)
        console.width = console.width if console.is_terminal else _SWEEP_WIDTH
        console.print(compare(rows, source))
    else:
        print("[" + ",".join(row.plan.to_json() if row.plan else "null" for row in rows) + "]")


def _may_try_meshes(config: Config) -> bool:
    return config.cluster.replicas == 1 and config.runtime == "native"


def _sweep_row(config: Config, spec: TaskSpec, size: int, replicas: int) -> SweepRow:
    config = replace(config, cluster=replace(config.cluster, replicas=replicas))
    cluster = describe_cluster(config, size)
    job = describe_job(config, spec, size)
    if replicas > 1 and job.least_ranks > cluster.world_size:
        return SweepRow(size, replicas, job.batch_size, None)
    return SweepRow(size, replicas, job.batch_size, find_plan_or_tight(job, cluster))
