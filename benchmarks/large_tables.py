"""Tables four times the memory allowed beside the same in memory, and dynamic beside fixed."""

import argparse
import contextlib
import os
import statistics
import tempfile
import threading
from collections.abc import Iterator

import psutil

from benchmarks import harness
from benchmarks.harness import Contender
from shardwright.conf.compose import load_config
from shardwright.units import MIB

RANKS = 2


@contextlib.contextmanager
def without_page_cache(folder: str) -> Iterator[None]:
    """Five times a second, drops the clean pages of the files that our ranks have open there."""
    done = threading.Event()

    def drop() -> None:
        while not done.wait(0.2):
            for rank in psutil.Process().children(recursive=True):
                with contextlib.suppress(OSError, psutil.NoSuchProcess):
                    paused = rank.status() == psutil.STATUS_STOPPED
                    for link in () if paused else os.scandir(f"/proc/{rank.pid}/fd"):
                        if os.readlink(link).startswith(folder):
                            with open(link, "rb") as file:
                                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    thread = threading.Thread(target=drop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def last_third(run: harness.Run) -> float:
    """The mean step, since rows are evicted in few of the steps."""
    return statistics.mean(run.step_seconds[len(run.step_seconds) * 2 // 3 :])


def on_disk(steps: int, folder: str) -> None:
    keys = ["+experiment=bench_kaggle", "model.dim=64", f"train.max_steps={steps}"]
    config = load_config(keys)
    tables = sum(config.data.table_rows) * 4 * (config.model.dim + 1)
    budget = tables // 4 // RANKS
    spilled = [*keys, f"cluster.memory_per_rank={budget}", "cluster.disk_per_rank=8GiB"]
    overrides = {
        "in memory": keys,
        "on disk": [*spilled, f"cluster.disk_dir={folder}/cached"],
        "on disk, page cache dropped": [*spilled, f"cluster.disk_dir={folder}/cold"],
    }
    with without_page_cache(f"{folder}/cold"):
        contenders = {
            name: Contender(harness.TRAINER, own, RANKS) for name, own in overrides.items()
        }
        runs = harness.interleave(contenders, lines=50)
    memory = runs["in memory"]
    print(f"Tables of {tables / MIB:,.0f} MiB, and {budget / MIB:,.0f} MiB allowed for a rank\n")
    harness.print_row("tables", "step, ms", "rate", "peak, MiB", "hits", "expected", header=True)
    for name, run in runs.items():
        cached = run.summary.get("tables", {}).values()
        rates = [
            f"{statistics.mean(table[key] for table in cached):.1%}" if cached else ""
            for key in ("hit_rate_last_tenth", "expected_hit_rate")
        ]
        step, rate = last_third(run), last_third(memory) / last_third(run)
        harness.print_row(name, f"{step * 1e3:.1f}", f"{rate:.0%}", harness.peak_mib([run]), *rates)


def dynamic() -> None:
    print()
    harness.print_row("preset", "fixed, ms", "dynamic, ms", "rate", header=True)
    for preset, steps in (("bench_kaggle", 100), ("bench_terabyte", 30)):
        keys = [f"+experiment={preset}", f"train.max_steps={steps}"]
        contenders = {
            ids: Contender(harness.TRAINER, [*keys, f"data.ids={ids}"], 2)
            for ids in ("identity", "dynamic")
        }
        fixed, keyed = harness.alternate(contenders, rounds=1).values()
        rate = harness.median_step(fixed) / harness.median_step(keyed)
        harness.print_row(
            f"`{preset}`", *map(harness.step_with_spread, (fixed, keyed)), f"{rate:.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="enough to fill the caches")
    parser.add_argument("--only", choices=["disk", "dynamic"])
    arguments = parser.parse_args()
    harness.print_host()
    if arguments.only != "dynamic":
        with tempfile.TemporaryDirectory(dir=".") as folder:
            on_disk(arguments.steps, os.path.abspath(folder))
    if arguments.only != "disk":
        dynamic()


if __name__ == "__main__":
    main()
