"""Runs the trainer or a peer under torchrun, and reads step times from the run folder."""

import contextlib
import json
import math
import os
import platform
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import psutil

from shardwright.trainer.monitoring.run_folder import read_metrics

TRAINER = "shardwright.launch.train"
WARM_UP_STEPS = 5

_CHECKOUT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Contender:
    module: str  # takes the trainer's overrides, and writes metrics.jsonl and summary.json
    overrides: list[str]
    ranks: int
    threads: int = 1
    site: Path | None = None  # a folder that holds another version of Shardwright, to run that
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    step_seconds: list[float]  # the mean between each two logged steps
    start_seconds: float  # from the launch to the end of the first step
    summary: dict
    plan: dict | None


class _Job:
    """A contender under torchrun, which can be paused."""

    def __init__(self, contender: Contender, folder: Path) -> None:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launch += [f"--nproc-per-node={contender.ranks}", "-m", contender.module]
        settings = [f"run_dir={folder}", f"cluster.threads_per_rank={contender.threads}"]
        self._command = [*launch, *settings, "train.log_every=1", *contender.overrides]
        self._folder, self._errors = folder, folder.with_suffix(".errors")
        self._resumed: list[float] = []
        self._started = time.time()
        paths = [str(path.resolve()) for path in (contender.site, _CHECKOUT) if path]
        with self._errors.open("w") as errors:
            self.process = psutil.Popen(
                self._command,
                cwd=folder.parent if contender.site else None,
                env={**os.environ, **contender.environment, "PYTHONPATH": os.pathsep.join(paths)},
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )

    def advance(self, lines: float) -> None:
        """Let it run until it has logged this many more lines, or has ended."""
        log = self._folder / "metrics.jsonl"

        def logged() -> int:
            return log.read_bytes().count(b"\n") if log.exists() else 0

        goal = logged() + lines
        self._resumed.append(time.time())
        self.signal(signal.SIGCONT)
        while self.process.poll() is None and logged() < goal:
            time.sleep(0.05)
        self.signal(signal.SIGSTOP)
        if self.process.poll():
            sys.exit(f"{' '.join(self._command)} failed:\n{self._errors.read_text()}")

    def signal(self, number: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (self.process, *self.process.children(recursive=True)):
                process.send_signal(number)

    def result(self) -> Run:
        return read_run(self._folder, self._started, self._resumed)


def read_run(folder: Path, started: float, resumed: Sequence[float] = ()) -> Run:
    """Steps that were paused are left out."""
    lines, plan = read_metrics(folder), folder / "plan.json"
    timed = [line for line in lines if line["step"] >= WARM_UP_STEPS and "eval" not in line]
    steps = [
        (b["time"] - a["time"]) / (b["step"] - a["step"])
        for a, b in pairwise(timed)
        if not any(a["time"] < moment < b["time"] for moment in resumed)
    ]
    summary = json.loads((folder / "summary.json").read_text())
    first = lines[0]["time"] - (lines[0]["step"] - 1) * statistics.median(steps or [0])
    start = first - started - summary.get("batch_building_seconds", 0)
    return Run(steps, start, summary, json.loads(plan.read_text()) if plan.exists() else None)


def interleave(contenders: dict[str, Contender], lines: float) -> dict[str, Run]:
    """The contenders take turns of this many logged steps, and are paused in between.

    The host's speed drifts by tens of percent within a minute. This way all meet the same drift.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        jobs = {}
        for number, (name, contender) in enumerate(contenders.items()):
            jobs[name] = _Job(contender, Path(folder, str(number)))
            stack.callback(jobs[name].signal, signal.SIGKILL)
            jobs[name].advance(1)
        while running := [job for job in jobs.values() if job.process.poll() is None]:
            for job in running:
                job.advance(lines)
        return {name: job.result() for name, job in jobs.items()}


def run(contender: Contender) -> Run:
    return interleave({"": contender}, math.inf)[""]


def alternate(
    contenders: dict[str, Contender], rounds: int, lines: int = 6
) -> dict[str, list[Run]]:
    """`interleave`, several times over."""
    results = [interleave(contenders, lines) for _ in range(rounds)]
    return {name: [each[name] for each in results] for name in contenders}


def steps_of(runs: list[Run]) -> list[float]:
    return [seconds for one in runs for seconds in one.step_seconds]


def median_step(runs: list[Run]) -> float:
    return statistics.median(steps_of(runs))


def step_with_spread(runs: list[Run]) -> str:
    return milliseconds(steps_of(runs))


def milliseconds(seconds: Sequence[float]) -> str:
    """The median, and the quartiles."""
    low, middle, high = statistics.quantiles(each * 1e3 for each in seconds)
    return f"{middle:.1f} ({low:.1f} to {high:.1f})"


def ratio(seconds: Sequence[float], others: Sequence[float]) -> str:
    """Of the medians."""
    return f"{statistics.median(seconds) / statistics.median(others):.2f}x"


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
    flags = set(info.read_text().split()) if info.exists() else set()
    extensions = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in flags]
    cores = f"{psutil.cpu_count()} cores"
    print(", ".join([name[1] if name else platform.processor(), cores, *extensions]) + "\n")


def print_row(*cells: object, header: bool = False) -> None:
    """A row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|" + " --- |" * len(cells))
