"""The CPU time and the bytes of a row-wise step on one rank of 8, 64 and 512.

One process plays rank 0 under torch's fake process group. Each other rank is taken to send it what
it sends itself, so sizes are realistic and values are not.
"""

import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright as sw
from benchmarks import harness
from shardwright.planner.plan import ShardPlan, TablePlan, even_ranges

TABLES, ROWS, DIM, SAMPLES = 26, 102_400, 64, 128


class Step(NamedTuple):
    cpu_seconds: float
    bytes_sent: int


class _Echo:
    """Stands in for the collectives, and counts the bytes that would leave the rank."""

    def __init__(self) -> None:
        self.bytes_sent = 0

    def all_to_all_single(self, buffer, message, receive, send, group, async_op) -> "_Echo":
        self.bytes_sent += (len(message) - send[0]) * message.itemsize
        if len(buffer) == len(receive) * send[0]:
            buffer.view(len(receive), send[0]).copy_(message[: send[0]])
        else:
            buffer.zero_()
        return self

    def wait(self) -> None:
        pass


@contextmanager
def _as_first_of(ranks: int) -> Iterator[_Echo]:
    echo = _Echo()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with (
            mock.patch.dict(os.environ, SHARDWRIGHT_SHARED_MEMORY="0"),
            mock.patch.object(dist, "all_to_all_single", echo.all_to_all_single),
        ):
            yield echo
    finally:
        dist.destroy_process_group()


def measure(ranks: int, steps: int) -> Step:
    """The median time and the mean bytes of a step with one uniform id a table and sample."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    names = [f"t{number}" for number in range(TABLES)]
    stripes = tuple(
        ShardPlan(rank, rows, (0, DIM)) for rank, rows in enumerate(even_ranges(ROWS, ranks))
    )
    plan = sw.Plan(ranks, tuple(TablePlan(name, ROWS, DIM, "row_wise", stripes) for name in names))
    bags = sw.EmbeddingBagCollection([sw.TableConfig(n, ROWS, DIM) for n in names], device="meta")
    lengths = torch.ones(TABLES * SAMPLES, dtype=torch.int64)
    results = []
    with _as_first_of(ranks) as echo:
        sw.shard(bags, optimizer=sw.TableOptimizer("rowwise_adagrad", lr=0.1), plan=plan)
        optimizer = sw.get_fused_optimizers(bags)
        for _ in range(steps):
            batch = sw.JaggedBatch(names, torch.randint(ROWS, lengths.shape), lengths)
            echo.bytes_sent = 0
            started = time.process_time()
            bags(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            results.append(Step(time.process_time() - started, echo.bytes_sent))
    seconds, sent = zip(*results, strict=True)
    return Step(statistics.median(seconds), sum(sent) // steps)


def main() -> None:
    harness.print_host()
    harness.print_row("ranks", "CPU, ms", "over 8 ranks", "MB sent", "over 8 ranks", header=True)
    steps = {ranks: measure(ranks, steps=200) for ranks in (8, 64, 512)}
    for ranks, step in steps.items():
        harness.print_row(
            ranks,
            f"{step.cpu_seconds * 1e3:.2f}",
            f"{step.cpu_seconds / steps[8].cpu_seconds:.2f}x",
            f"{step.bytes_sent / 1e6:.2f}",
            f"{step.bytes_sent / steps[8].bytes_sent:.2f}x",
        )


if __name__ == "__main__":
    main()
