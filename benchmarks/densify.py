"""Summing 8 micro-batches' gradients densely or by coalescing, by the size of the table."""

import statistics
import time

import torch

from benchmarks import harness
from shardwright.sharding.tables.gradient import ShardGradient, coalesce

IDS, PASSES = 2048, 8


def milliseconds(rows: int, dim: int) -> list[float]:
    skewed = (torch.rand(PASSES, IDS) * torch.tensor(rows).log()).exp().long() - 1
    parts = [coalesce(ids, torch.randn(IDS, dim)) for ids in skewed]
    times: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(31):
        for dense, seconds in times.items():
            gradient = ShardGradient(torch.empty(rows, dim), torch.float32, dense=dense)
            started = time.perf_counter()
            for part in parts:
                gradient.add_rows(part)
            gradient.as_rows()
            seconds.append(time.perf_counter() - started)
    return [statistics.median(seconds) * 1e3 for seconds in times.values()]


def main() -> None:
    torch.set_num_threads(1)
    harness.print_host()
    titles = [f"dim {dim}, {way}, ms" for dim in (16, 128) for way in ("dense", "coalesced")]
    harness.print_row("rows", *titles, header=True)
    for rows in (2**6, 2**8, 2**10, 2**12, 2**14, 2**16, 2**18):
        cells = (f"{ms:.2f}" for dim in (16, 128) for ms in milliseconds(rows, dim))
        harness.print_row(f"{rows:,}", *cells)


if __name__ == "__main__":
    main()
