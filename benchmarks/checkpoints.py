"""Saving and loading a 2 GB model, beside a plain write and read of the same bytes."""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import shardwright as sw
from benchmarks import harness


def timed(work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def forget(path: Path) -> None:
    """Drop a file from the page cache."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(write, read, folder: Path) -> list[float]:
    """Seconds to write into `folder`, to read from the page cache, and to read from disk."""
    write()  # once untimed: a virtual machine is slow to hand out pages that were not just freed
    shutil.rmtree(folder)
    times = [timed(write), timed(read)]
    for path in folder.iterdir():
        forget(path)
    times.append(timed(read))
    shutil.rmtree(folder)
    return times


def main() -> None:
    model = sw.EmbeddingBagCollection([sw.TableConfig("big", 7_812_500, 64)], device="meta")
    sw.shard(model, optimizer=sw.TableOptimizer("sgd", lr=1))
    (values,) = model.bag("big").weight.local_shards.values()
    raw, state, times = values.numpy().data.cast("B"), {"model": model}, []
    with tempfile.TemporaryDirectory() as folder:
        plain, ours = Path(folder, "plain"), Path(folder, "ours")

        def write() -> None:
            plain.mkdir()
            with (plain / "values").open("wb") as file:
                file.write(raw)
                os.fsync(file.fileno())

        def read() -> None:
            with (plain / "values").open("rb") as file:
                file.readinto(raw)

        def save() -> None:
            sw.save_checkpoint(ours, state)

        def load() -> None:
            sw.load_checkpoint(ours, state)

        for _ in range(5):
            times.append((measure(write, read, plain), measure(save, load, ours)))
    harness.print_host()
    harness.print_row("2 GB", "plain, s", "ours, s", "ratio", header=True)
    for index, name in enumerate(
        ("save, with fsync", "load from the page cache", "load from disk")
    ):
        base, own = (statistics.median(run[side][index] for run in times) for side in (0, 1))
        harness.print_row(name, f"{base:.2f}", f"{own:.2f}", f"{own / base:.2f}x")


if __name__ == "__main__":
    main()
