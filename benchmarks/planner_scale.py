"""The planner under short memory, and on many tables and ranks."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import harness
from shardwright.conf.compose import load_config
from shardwright.planner.make_plan import find_plan
from shardwright.planner.remedies import smallest_memory
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.job import describe_job
from shardwright.trainer.planning import describe_cluster

CRITEO = ("criteo_kaggle", "mlperf_dlrm_v1", "mlperf_dlrm_dcnv2")


def workload(path: Path, ranks: int, *overrides: str) -> tuple[Job, Cluster]:
    config = load_config([f"planner.tables={path}", "cluster.ranks_per_host=8", *overrides])
    return describe_job(config, load_task_spec(config), ranks), describe_cluster(config, ranks)


def tightest(path: Path, ranks: int) -> tuple[float, float]:
    """What the least memory that fits leaves for tables, over their mean a rank.

    Also the step, over that of a plan with ample memory.
    """
    job, cluster = workload(path, ranks, "cluster.memory_per_rank=1TiB")
    plan = find_plan(job, replace(cluster, memory=(smallest_memory(job, cluster),) * ranks))
    mean = sum(table.rows * (table.dim + 1) * 4 for table in job.tables) / ranks
    left = min(
        r.memory_bytes - r.peak_bytes + r.items["weights"] + r.items["optimizer_state"]
        for r in plan.ranks
    )
    return left / mean, plan.step_seconds / find_plan(job, cluster).step_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, help="the folder of workload files")
    folder = parser.parse_args().workloads
    harness.print_host()
    harness.print_row(
        "workload", "ranks", "least room for tables", "step / roomy step", header=True
    )
    for name in CRITEO:
        for ranks in (8, 64):
            room, step = tightest(folder / f"{name}.json", ranks)
            harness.print_row(f"`{name}`", ranks, f"{room:.3f}x the mean", f"{step:.2f}")
    print()
    harness.print_row("on 512 ranks", "tables", "seconds", "gap", "idle ranks", header=True)
    for name in (
        "mlperf_dlrm_dcnv2",
        *(f"nvidia_{n}" for n in ("medium", "large", "jumbo", "colossal")),
    ):
        job, cluster = workload(folder / f"{name}.json", 512, "cluster.memory_per_rank=80GiB")
        started = time.perf_counter()
        plan = find_plan(job, cluster)
        seconds, gap = (
            time.perf_counter() - started,
            plan.step_seconds / plan.lower_bound_seconds - 1,
        )
        idle = 512 - len(
            {
                shard.rank
                for table in plan.tables
                if table.sharding != "replicated"
                for shard in table.shards
            }
        )
        harness.print_row(f"`{name}`", f"{len(job.tables):,}", f"{seconds:.2f}", f"{gap:.1%}", idle)


if __name__ == "__main__":
    main()
