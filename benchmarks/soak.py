"""Kills a rank with SIGKILL at random moments, saves included, under torchrun's --max-restarts.

Every run must end with the weights and the losses of the unbroken run, bit for bit.
"""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import harness
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.trainer.checkpoint.saved_runs import saved_steps
from shardwright.trainer.monitoring.run_folder import read_metrics

STEPS_A_KILL = 30
SETTINGS = [
    "optim.tables.name=lamb",
    "data.max_table_rows=20000",
    "data.eval_fraction=0.001",
    "train.log_every=1",
    "checkpoint.every_steps=4",
]


def outcome(run: Path) -> tuple[list, dict]:
    """Each step's loss, and the digest of every chunk of the last weights and optimizer state."""
    steps = saved_steps(run)
    tensors = read_manifest(steps[max(steps)])["tensors"]
    digests = {
        key: [chunk["digest"] for chunk in entry["chunks"]] for key, entry in tensors.items()
    }
    return [(line["step"], line["loss"]) for line in read_metrics(run)], digests


def train(run: Path, steps: int, kills: int, rng: random.Random) -> int:
    """Returns how many of the kills left a checkpoint half written."""
    launch = [
        "--standalone",
        "--nproc-per-node=2",
        f"--max-restarts={kills}",
        "-m",
        harness.TRAINER,
    ]
    settings = [*SETTINGS, f"train.max_steps={steps}", f"run_dir={run}"]
    command, in_saves = [sys.executable, "-m", "torch.distributed.run", *launch, *settings], 0
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as job,
    ):
        try:
            since = time.time()
            for kill in range(kills):
                _wait(
                    job, lambda since=since: any(m["time"] > since for m in read_metrics(run)[-1:])
                )
                time.sleep(rng.uniform(0, 0.15))
                if kill % 2:
                    _wait(job, lambda since=since: _saving(run, since))
                ranks = psutil.Process(job.pid).children()
                rng.choice(ranks).kill()
                in_saves += _saving(run, since)
                _wait(job, lambda ranks=ranks: not any(rank.is_running() for rank in ranks))
                since = time.time()
            job.wait(300)
        finally:
            job.terminate()
        log.seek(0)
        assert job.returncode == 0, log.read()
    return in_saves


def _saving(run: Path, since: float) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return any(path.stat().st_mtime > since for path in run.glob("checkpoints/.*.partial"))
    return False


def _wait(job: subprocess.Popen, condition) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert job.poll() is None and time.monotonic() < deadline, "the job ended or stalled early"
        time.sleep(0.005)


def soak(folder: Path, runs: int, kills: int, seed: int) -> int:
    rng, steps, in_saves = random.Random(seed), STEPS_A_KILL * (kills + 1), 0
    train(folder / "unbroken", steps, 0, rng)
    for number in range(runs):
        in_saves += train(folder / str(number), steps, kills, rng)
        assert outcome(folder / str(number)) == outcome(folder / "unbroken"), (
            f"run {number} differs"
        )
    return in_saves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--kills", type=int, default=10, help="in each run")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        in_saves = soak(Path(folder), arguments.runs, arguments.kills, arguments.seed)
    print(f"{arguments.runs * arguments.kills} kills, {in_saves} in a save: all ended bit-equal.")


if __name__ == "__main__":
    main()
