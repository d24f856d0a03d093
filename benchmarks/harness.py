"""Runs the trainer or a peer under torchrun, and reads step times from the run folder."""

import contextlib
import json
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

from shardwright.trainer.run_folder import read_metrics

TRAINER = "shardwright.launch.train"
WARM_UP_STEPS = 5


@dataclass(frozen=True)
class Contender:
    module: str  # takes the trainer's overrides, and writes metrics.jsonl and summary.json
    overrides: list[str]
    ranks: int
    threads: int = 1


@dataclass(frozen=True)
class Run:
    step_seconds: list[float]  # the mean between each two logged steps
    start_seconds: float  # from the launch to the end of the first step
    summary: dict
    plan: dict | None


def run(contender: Contender) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launch += [f"--nproc-per-node={contender.ranks}", "-m", contender.module]
        settings = [f"run_dir={folder}", f"cluster.threads_per_rank={contender.threads}"]
        command = [*launch, *settings, "train.log_every=1", *contender.overrides]
        started = time.time()
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
        return read_run(Path(folder), started)


def read_run(folder: Path, started: float) -> Run:
    lines, plan = read_metrics(folder), folder / "plan.json"
    timed = [line for line in lines if line["step"] >= WARM_UP_STEPS and "eval" not in line]
    steps = [(b["time"] - a["time"]) / (b["step"] - a["step"]) for a, b in pairwise(timed)]
    summary = json.loads((folder / "summary.json").read_text())
    first = lines[0]["time"] - (lines[0]["step"] - 1) * statistics.median(steps or [0])
    start = first - started - summary.get("batch_building_seconds", 0)
    return Run(steps, start, summary, json.loads(plan.read_text()) if plan.exists() else None)


def alternate(contenders: dict[str, Contender], rounds: int) -> dict[str, list[Run]]:
    """Each contender in turn, `rounds` times, so that a slow spell of the host hits all alike."""
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            runs[name].append(run(contender))
    return runs


def median_step(runs: list[Run]) -> float:
    return statistics.median(seconds for one in runs for seconds in one.step_seconds)


def step_with_spread(runs: list[Run]) -> str:
    """The median step in ms, and its quartiles."""
    low, middle, high = statistics.quantiles(s * 1e3 for one in runs for s in one.step_seconds)
    return f"{middle:.1f} ({low:.1f} to {high:.1f})"


def peak_mib(runs: list[Run]) -> str:
    return f"{max(max(one.summary['peak_rss_bytes']) for one in runs) / 2**20:,.0f}"


def memory_of(job: psutil.Process) -> int:
    """Resident bytes of a process and all that it has started."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (job, *job.children(recursive=True)):
            total += process.memory_info().rss
    return total


def print_host() -> None:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    print(f"{name[1] if name else platform.processor()}, {psutil.cpu_count()} cores\n")


def print_row(*cells: object, header: bool = False) -> None:
    """A row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|" + " --- |" * len(cells))
