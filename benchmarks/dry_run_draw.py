"""The dry run's memory and step time on jobs drawn at random, each after its own `calibrate`.

A job that has a core for each rank runs twice, which shows the error of simply repeating it.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import harness
from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.planner.plan import Plan
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.planning import describe_cluster, plan_for
from shardwright.units import GIB, MIB

MOST_BYTES = 6 * GIB  # of all ranks: a job that the `cpu` preset puts above these is drawn anew
MOST_STEP_SECONDS = 0.5
TRAINING_SECONDS = 4
FILE_ROWS = 400_000


def log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def as_list(values: list[int]) -> str:
    return f"[{','.join(map(str, values))}]"


def draw_model(rng: random.Random) -> list[str]:
    model = rng.choice(["dlrm", "dlrm", "dcnv2", "deepfm", "shared_bottom", "mmoe"])
    widths = [rng.choice([64, 128, 256, 512, 1024]) for _ in range(rng.randint(1, 3))]
    layers = "shared" if model in ("shared_bottom", "mmoe") else "top"
    return [
        f"model={model}",
        f"model.dim={rng.choice([8, 16, 32, 64, 128])}",
        f"model.{layers}={as_list(sorted(widths, reverse=True))}",
        f"train.batch_size={2 ** rng.randint(7, 15)}",
    ]


def draw_data(rng: random.Random, file: Path) -> list[str]:
    """Tables in memory, dynamic, or with the largest on disk."""
    store = rng.choice(["memory", "memory", "memory", "dynamic", "disk"])
    dynamic = ["data.ids=dynamic"] if store == "dynamic" else []
    if rng.random() < 0.25:
        return ["data=table", f"data.path={file}", "data.label=label", *dynamic]
    rows = [log_uniform(rng, 10, 3e6) for _ in range(log_uniform(rng, 2, 200))]
    longest = rng.choice([1, 1, 10, 60])
    keys = [f"data.table_rows={as_list(rows)}", "data.rows=2000000", "data.eval_fraction=0.001"]
    keys.append(f"data.ids_per_sample={as_list([log_uniform(rng, 1, longest) for _ in rows])}")
    if store == "disk":
        name = f"cat_{rows.index(max(rows))}"
        keys += ["cluster.disk_per_rank=20GiB", f"+planner.constraints.{name}.cache_rows=200000"]
    return keys + dynamic


def draw_training(rng: random.Random) -> list[str]:
    rule = rng.choice(["sgd", "adagrad", "rowwise_adagrad", "rowwise_adagrad", "adam", "lamb"])
    keys = [f"optim.tables.name={rule}", f"cluster.world_size={rng.choice([1, 1, 2, 2, 2, 3, 4])}"]
    keys.append(f"optim.dense.name={rng.choice(['sgd', 'adagrad', 'adam', 'adam', 'lamb'])}")
    chances = {
        "train.precision=bf16": 0.2,
        "train.table_precision=bf16": 0.15,
        "train.exchange_precision=bf16": 0.15,
        "train.accumulation_steps=4": 0.15,
        "train.clip_norm=1": 0.15,
        "checkpoint.keep=0": 0.5,
    }
    return keys + [key for key, chance in chances.items() if rng.random() < chance]


def draw_job(rng: random.Random, file: Path) -> tuple[list[str], Plan]:
    while True:
        keys = [*draw_model(rng), *draw_data(rng, file), *draw_training(rng)]
        config = load_config(keys)
        try:
            cluster = describe_cluster(config, config.cluster.world_size)
            plan = plan_for(config, load_task_spec(config, quiet=True), cluster)
        except ShardwrightError:  # it does not fit
            continue
        size = sum(rank.peak_bytes for rank in plan.ranks)
        if size <= MOST_BYTES and plan.step_seconds <= MOST_STEP_SECONDS:
            steps = int(np.clip(TRAINING_SECONDS / plan.step_seconds, 20, 400))
            return [*keys, f"train.max_steps={steps}", "optim.tables.lr=0.001"], plan


def write_file(path: Path) -> None:
    rng = np.random.default_rng(0)
    columns = {"label": rng.integers(2, size=FILE_ROWS)}
    for number, ids in enumerate((200_000, 100_000, 3000, 200, 10)):
        columns[f"c{number}_id"] = (ids ** rng.random(FILE_ROWS)).astype(int)
    columns |= {f"x{number}": rng.random(FILE_ROWS) for number in range(4)}
    pyarrow.csv.write_csv(pa.table(columns), path)


def shardwright(command: str, keys: list[str]) -> None:
    cli = [sys.executable, "-m", "shardwright.launch.cli", command, "cluster.threads_per_rank=1"]
    done = subprocess.run([*cli, *keys], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command} {' '.join(keys)} failed:\n{done.stderr}")


def train(keys: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        shardwright("train", [*keys, f"run_dir={folder}", f"cluster.disk_dir={folder}/disk"])
        return json.loads(Path(folder, "summary.json").read_text())


def measure(keys: list[str], ranks: int, folder: Path, *, timed: bool) -> dict:
    """The job's summaries, and the hardware file that it was planned with."""
    if not timed:
        return {"keys": keys, "runs": [train(keys)]}
    hardware = f"cluster.hardware={folder}/hardware.json"
    shardwright("calibrate", [hardware, f"cluster.world_size={ranks}"])
    runs = [train([*keys, hardware]) for _ in range(2)]
    return {
        "keys": keys,
        "runs": runs,
        "hardware": json.loads((folder / "hardware.json").read_text()),
    }


def errors_of(job: dict) -> dict[str, float]:
    """Memory's is that of the rank that is furthest off."""
    first, *again = job["runs"]
    peaks = zip(first["estimated_peak_bytes"], first["peak_rss_bytes"], strict=True)
    errors = {"memory": max((estimate / peak - 1 for estimate, peak in peaks), key=abs)}
    if again:
        step = first["step_seconds"]["measured"]["step"]
        errors["step"] = first["step_seconds"]["predicted"]["step"] / step - 1
        errors["repeat"] = again[0]["step_seconds"]["measured"]["step"] / step - 1
    return errors


def print_summary(errors: list[dict[str, float]]) -> None:
    print()
    titles = "jobs", "median", "90th percentile", "lowest", "highest"
    harness.print_row("error of", *titles, header=True)
    for kind in ("memory", "step", "repeat"):
        if signed := [each[kind] for each in errors if kind in each]:
            sizes = np.abs(signed)
            spread = f"{statistics.median(sizes):.1%}", f"{np.percentile(sizes, 90):.1%}"
            harness.print_row(
                kind, len(signed), *spread, f"{min(signed):+.1%}", f"{max(signed):+.1%}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True, help="0 to 99 are for fitting")
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--memory-only", action="store_true", help="with the `cpu` preset")
    parser.add_argument("--log", type=Path, help="JSON Lines of the jobs; a second call goes on")
    arguments = parser.parse_args()
    harness.print_host()
    log = arguments.log
    jobs = list(map(json.loads, log.read_text().splitlines())) if log and log.exists() else []
    harness.print_row("job", "ranks", "peak, MiB", "memory", "step", "repeat", header=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["XDG_CACHE_HOME"] = name
        write_file(folder / "rows.csv")
        for number in range(arguments.jobs):
            if number == len(jobs):
                rng = random.Random(f"{arguments.seed}/{number}")
                keys, plan = draw_job(rng, folder / "rows.csv")
                timed = (
                    plan.world_size <= len(os.sched_getaffinity(0)) and not arguments.memory_only
                )
                jobs.append(measure(keys, plan.world_size, folder, timed=timed))
                if log:
                    with log.open("a") as file:
                        print(json.dumps(jobs[-1]), file=file)
            peaks = jobs[number]["runs"][0]["peak_rss_bytes"]
            cells = (f"{error:+.1%}" for error in errors_of(jobs[number]).values())
            harness.print_row(number, len(peaks), f"{max(peaks) / MIB:,.0f}", *cells)
    print_summary([errors_of(job) for job in jobs])


if __name__ == "__main__":
    main()
