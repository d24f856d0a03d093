"""Preparation of generated Criteo text beside TorchRec's, and training from what it wrote."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import psutil

from benchmarks import harness
from benchmarks.criteo_text import write_criteo
from benchmarks.harness import Contender

HASHING = ["data.ids=hash", "data.max_table_rows=1000000"]


def prepare(path: Path, overrides: list[str], cores: int | None = None) -> tuple[float, int]:
    """The whole command's seconds, and the peak of all its processes' memory together."""
    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        keys = ["data=criteo", f"data.path={path}", f"data.cache_dir={cache}", *overrides]
        started, peak = time.perf_counter(), 0
        command = [sys.executable, "-m", "shardwright.launch.prepare", *keys]
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as job:
            job.cpu_affinity(job.cpu_affinity()[:cores])
            while job.poll() is None:
                peak = max(peak, harness.memory_of(job))
                time.sleep(0.05)
            if job.returncode:
                sys.exit(job.stderr.read().decode())
        return time.perf_counter() - started, peak


def torchrec_seconds(path: Path) -> float:
    from torchrec.datasets.criteo import BinaryCriteoUtils

    files = [f"{path}_{part}.npy" for part in ("dense", "sparse", "labels")]
    started = time.perf_counter()  # unlike ours, without its imports
    with contextlib.redirect_stdout(None), warnings.catch_warnings(action="ignore"):
        BinaryCriteoUtils.tsv_to_npys(str(path), *files)
        BinaryCriteoUtils.sparse_to_contiguous(files[1:2], str(path.parent), frequency_threshold=3)
    return time.perf_counter() - started


def compare_training(path: Path) -> None:
    """By the mean step, since blocks are read in few of the steps."""
    keys = ["+experiment=bench_kaggle", "data=criteo", f"data.path={path}", "train.max_steps=600"]
    keys += [f"data.cache_dir={path.parent}/cache", "data.eval_fraction=0"]
    contenders = {
        "files": Contender(harness.TRAINER, keys, 2),
        "memory": Contender("benchmarks.from_memory", keys, 2),
    }
    files, memory = (
        statistics.median(statistics.mean(run.step_seconds) for run in runs)
        for runs in harness.alternate(contenders, rounds=1, lines=20).values()
    )
    print(
        f"\nA step takes {files * 1e3:.1f} ms from prepared files, and {memory * 1e3:.1f} ms on "
        f"batches in memory: {memory / files:.1%} of the rate."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[10**6, 10**7])
    few, many = parser.parse_args().rows
    harness.print_host()
    harness.print_row("by", "rows", "seconds", "rows/s", "peak, MiB", header=True)
    with tempfile.TemporaryDirectory() as folder:
        paths = {rows: Path(folder, f"day_{rows}") for rows in (few, many)}
        for rows, path in paths.items():
            write_criteo(path, rows)
        seconds = torchrec_seconds(paths[few])
        harness.print_row(
            "TorchRec, vocabulary", f"{few:,}", f"{seconds:.1f}", f"{few / seconds:,.0f}", ""
        )
        cases = [("vocabulary, one core", few, [], 1)]
        cases += [
            (how, rows, keys, None)
            for how, keys in (("vocabulary", []), ("hashing", HASHING))
            for rows in paths
        ]
        for how, rows, keys, cores in cases:
            runs = [prepare(paths[rows], keys, cores) for _ in range(5 if rows == few else 1)]
            seconds, peak = map(statistics.median, zip(*runs, strict=True))
            cells = f"{rows:,}", f"{seconds:.1f}", f"{rows / seconds:,.0f}", f"{peak / 2**20:,.0f}"
            harness.print_row(f"ours, {how}", *cells)
        compare_training(paths[few])


if __name__ == "__main__":
    main()
