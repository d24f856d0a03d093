"""Runs jobs in processes of their own, so that a crash or a hang costs only that job."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

Record = dict[str, Any]  # with "error" if it stands for a failure

RECORD_PREFIX = "RECORD "  # of the lines in which a job prints its records

_ROOT = Path(__file__).resolve().parents[2]
_KEPT_CHARACTERS = 12_000
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Job:
    """`python -m module *arguments`, as the ranks of a job in an empty folder."""

    name: str
    module: str
    arguments: Sequence[str]
    ranks: int = 1
    read: Callable[[Path], Record] | None = None  # gets a record from the folder, after a success
    fallback: "Job | None" = None  # runs if this one fails


def run_jobs(jobs: Sequence[Job], deadline: float, at_once: int) -> dict[str, Record]:
    """Each job's outcome, by name. All have ended by `deadline`, a time of `time.monotonic`."""
    environment = os.environ | {"PYTHONFAULTHANDLER": "1"}
    paths = [str(_ROOT), *environment.get("PYTHONPATH", "").split(os.pathsep)]
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in paths if path)
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo")  # this host's name may not resolve
    if min(at_once, len(jobs)) > 1:
        environment["OMP_NUM_THREADS"] = "1"

    def run_with_fallbacks(job: Job) -> dict[str, Record]:
        outcomes = {job.name: _run(job, deadline, environment)}
        if job.fallback and outcomes[job.name]["status"] == "failed":
            outcomes |= run_with_fallbacks(job.fallback)
        return outcomes

    with ThreadPoolExecutor(at_once) as threads:
        futures = [threads.submit(run_with_fallbacks, job) for job in jobs]
        try:
            return {name: each for future in futures for name, each in future.result().items()}
        finally:  # Ctrl-C reaches the running jobs too, and no more may start
            threads.shutdown(cancel_futures=True)


def _run(job: Job, deadline: float, environment: dict[str, str]) -> Record:
    started = time.monotonic()
    if started >= deadline:
        return {"status": "timed out", "seconds": 0, "records": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "log").open("a") as log:
            command = [sys.executable, "-u", "-m", job.module, *job.arguments]
            ranks = [
                subprocess.Popen(
                    command, cwd=folder, env=environment | place, stdout=log, stderr=log
                )
                for place in _places(job.ranks)
            ]
        status = _wait(ranks, deadline)
        records, output = _read_log(folder / "log")
        if status == "passed" and job.read:
            try:
                records.append(job.read(folder))
            except Exception as error:
                records.append({"error": f"its results cannot be read: {error!r}"})
    if status == "passed" and any("error" in record for record in records):
        status = "failed"
    return {
        "status": status,
        "seconds": round(time.monotonic() - started, 1),
        "records": records,
        "exit_codes": [rank.returncode for rank in ranks],
        "output": output[-_KEPT_CHARACTERS:],
    }


def _places(ranks: int) -> list[dict[str, str]]:
    """The variables that torchrun would set, without the seconds that it takes to start."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _wait(ranks: list[subprocess.Popen[bytes]], deadline: float) -> str:
    """Wait until all ranks have ended, one has failed, or the time is up. Then end the rest."""
    while True:
        codes = [rank.poll() for rank in ranks]
        if any(codes) or None not in codes or time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    _end([rank for rank in ranks if rank.poll() is None])
    if any(codes):
        return "failed"
    return "timed out" if None in codes else "passed"


def _end(ranks: list[subprocess.Popen[bytes]]) -> None:
    """SIGABRT has Python print where each thread stands. Then all is killed, with its children."""
    processes = []
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(rank.pid)
            processes += [process, *process.children(recursive=True)]
            process.rlimit(psutil.RLIMIT_CORE, (0, 0))
            process.send_signal(signal.SIGABRT)
    for rank in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            rank.wait(1)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for rank in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            rank.wait(1)


def _read_log(path: Path) -> tuple[list[Record], str]:
    """The records in a job's output, and the rest of it."""
    records, rest = [], []
    for line in path.read_text(errors="replace").splitlines():
        try:
            records.append(json.loads(line.partition(RECORD_PREFIX)[2]))
        except ValueError:
            rest.append(line)
    return records, "\n".join(rest)
