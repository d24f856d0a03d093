"""Runs the trainer or a peer under torchrun, and reads step times from the run folder."""

import contextlib
import json
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

TRAINER = "shardwright.launch.train"
WARM_UP_STEPS = 5


@dataclass(frozen=True)
class Run:
    step_seconds: list[float]
    summary: dict
    plan: dict | None


def run(module: str, ranks: int, overrides: list[str]) -> Run:
    """`module` takes the trainer's overrides, and writes metrics.jsonl and summary.json."""
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        settings = [f"run_dir={folder}", "train.log_every=1", *overrides]
        command = [*launch, f"--nproc-per-node={ranks}", "-m", module, *settings]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
        lines = [
            json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()
        ]
        times = [line["time"] for line in lines[WARM_UP_STEPS:] if "eval" not in line]
        plan = Path(folder, "plan.json")
        return Run(
            [later - earlier for earlier, later in pairwise(times)],
            json.loads(Path(folder, "summary.json").read_text()),
            json.loads(plan.read_text()) if plan.exists() else None,
        )


def alternate(
    contenders: dict[str, tuple[str, list[str]]], ranks: int, rounds: int
) -> dict[str, list[Run]]:
    """Each contender in turn, `rounds` times, so that a slow spell of the host hits all alike."""
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (module, overrides) in contenders.items():
            runs[name].append(run(module, ranks, overrides))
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
