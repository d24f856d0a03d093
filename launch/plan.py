"""Say what each rank will hold, without starting any."""

import sys
from collections.abc import Sequence

from rich.console import Console

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.launch.multirun import run_or_sweep
from shardwright.planner.io.page import plan_page
from shardwright.planner.io.terminal import compare, describe
from shardwright.planner.make_plan import find_plan
from shardwright.planner.plan import Plan
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.job import describe_job
from shardwright.trainer.planning import describe_cluster, plan_for, world_size_of
from shardwright.trainer.tasks.spec import TaskSpec


def main(argv: Sequence[str]) -> int:
    return run_or_sweep("plan", __doc__, argv, _show_plan)


def _show_plan(config: Config) -> int:
    spec = load_task_spec(config)
    if isinstance(config.cluster.world_size, tuple):
        _sweep(config, spec, config.cluster.world_size)
        return 0
    cluster = describe_cluster(config, world_size_of(config, lambda: spec))
    plan = plan_for(config, spec, cluster)
    source = cluster.hardware.source
    if config.output == "text":
        Console(highlight=False).print(describe(plan, source))
    else:
        text = plan.to_json() if config.output == "json" else plan_page(plan, source)
        sys.stdout.write(text.encode("ascii", "xmlcharrefreplace").decode())
    return 0


def _sweep(config: Config, spec: TaskSpec, sizes: tuple[int, ...]) -> None:
    if config.output == "html" or config.planner.plan:
        raise ShardwrightError("output=html and planner.plan take one world size, not several")
    plans: dict[int, tuple[int, Plan | None]] = {}
    for size in sizes:
        cluster = describe_cluster(config, size)
        job = describe_job(config, spec, size)
        plans[size] = job.batch_size, find_plan(job, cluster)
    if config.output == "text":
        Console(highlight=False).print(compare(plans))
    else:
        documents = [plan.to_json() if plan else "null" for _, plan in plans.values()]
        print("[" + ",".join(documents) + "]")
