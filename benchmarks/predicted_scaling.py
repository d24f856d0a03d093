"""What the cost model predicts for MLPerf's shapes on 8 to 512 ranks. Nothing is run."""

import sys

from benchmarks import harness
from shardwright.conf.compose import load_config
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.planning import describe_cluster, plan_for

CLUSTER = [
    "cluster.ranks_per_host=8",
    "cluster.memory_per_rank=80GiB",
    "planner.batch_per_rank=512",
]
SIZES = (8, 32, 128, 512)


def main() -> None:
    """Arguments are further overrides, such as cluster.hardware=a100_80gb."""
    harness.print_row("predicted samples/s", *(f"{size} ranks" for size in SIZES), header=True)
    for preset in ("mlperf_dlrm_v1", "mlperf_dlrm_dcnv2"):
        for sharding in ("table_wise", "column_wise", "auto"):
            keys = [f"+experiment={preset}", f"planner.sharding={sharding}", *CLUSTER]
            config = load_config([*keys, *sys.argv[1:]])
            spec = load_task_spec(config)
            plans = (plan_for(config, spec, describe_cluster(config, size)) for size in SIZES)
            rates = (float(f"{512 * plan.world_size / plan.step_seconds:.3g}") for plan in plans)
            harness.print_row(f"`{preset}`, {sharding}", *(f"{rate:,.0f}" for rate in rates))


if __name__ == "__main__":
    main()
