"""The calibrated cost model against real steps on two hosts with a slowed link. Needs root."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.hosts import Host, two_hosts

KEYS = ["+experiment=bench_kaggle", "data.max_table_rows=1000000", "model.dim=64"]


def on_both(hosts: list[Host], command: str, overrides: list[str]) -> None:
    place = [f"MASTER_ADDR={hosts[0].address}", "MASTER_PORT=29500", "WORLD_SIZE=2"]
    words = [sys.executable, "-m", f"shardwright.launch.{command}", "cluster.threads_per_rank=1"]
    words += ["cluster.timeout_seconds=120", *overrides]
    ranks = [
        subprocess.Popen(host.command(*place, f"RANK={rank}", *words), stdout=subprocess.DEVNULL)
        for rank, host in enumerate(hosts)
    ]
    if any([rank.wait() for rank in ranks]):  # noqa: C419
        sys.exit(f"{command} failed")


def main() -> None:
    harness.print_host()
    harness.print_row(
        "link, Mbit/s", "sharding", "predicted, ms", "measured, ms", "error", header=True
    )
    for megabits in (1000, 200):
        with two_hosts(megabits) as hosts, tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            on_both(hosts, "calibrate", [])
            for sharding in ("table_wise", "column_wise", "row_wise"):
                keys = [*KEYS, f"planner.sharding={sharding}", "cluster.hardware=hardware.json"]
                keys += [f"run_dir={sharding}", "train.max_steps=20", "train.log_every=1"]
                on_both(hosts, "train", [*keys, "data.eval_fraction=0"])
                run = harness.read_run(Path(sharding), time.time())
                predicted = max(rank["step_seconds"] for rank in run.plan["ranks"])
                measured = harness.median_step([run])
                times = (f"{seconds * 1e3:.0f}" for seconds in (predicted, measured))
                harness.print_row(megabits, sharding, *times, f"{predicted / measured - 1:+.0%}")
            os.chdir("/")


if __name__ == "__main__":
    main()
