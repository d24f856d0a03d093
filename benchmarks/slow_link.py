"""The predicted step and the choice of plan, on two hosts with a slowed link. Needs root."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness, plan_choice
from benchmarks.hosts import Host, two_hosts

KEYS = ["+experiment=bench_kaggle", "data.max_table_rows=100000", "model.dim=64"]
KEYS += ["train.max_steps=16", "train.log_every=1", "data.eval_fraction=0"]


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


def measure(megabits: int) -> dict[str, harness.Run]:
    runs = {}
    with (
        two_hosts(megabits) as hosts,
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
    ):
        on_both(hosts, "calibrate", [])
        for number, (name, kind) in enumerate(plan_choice.SHARDINGS.items()):
            keys = [*KEYS, f"planner.sharding={kind}", "cluster.hardware=hardware.json"]
            on_both(hosts, "train", [*keys, f"run_dir=run_{number}"])
            runs[name] = harness.read_run(Path(f"run_{number}"), time.time())
    return runs


def main() -> None:
    harness.print_host()
    plan_choice.print_header("link")
    for megabits in (1000, 200):
        runs = measure(megabits)
        seconds = {name: harness.median_step([run]) for name, run in runs.items()}
        plan_choice.print_choice(f"{megabits:,} Mbit/s", seconds)
        predicted = {n: run.summary["step_seconds"]["predicted"]["step"] for n, run in runs.items()}
        errors = (f"{predicted[name] / seconds[name] - 1:+.0%}" for name in runs)
        harness.print_row("the prediction's error", *errors, "", "")


if __name__ == "__main__":
    main()
