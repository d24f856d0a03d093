"""Tables alone between two hosts, under `shard` and under TorchRec. It needs root.

The hosts are network namespaces, joined by a slowed link. Each has one rank.
"""

import argparse
import os
import subprocess
import sys

import torch
import torch.distributed as dist

from benchmarks import harness
from benchmarks.hosts import two_hosts
from benchmarks.table_shapes import SHAPES, Shape, draw_ids
from benchmarks.torchrec_models import TablesAlone, keyed_batch, under_shard, under_torchrec
from benchmarks.turns import take_turns

RANKS = 2


def compare(name: str, shape: Shape) -> None:
    steps = [under_shard(TablesAlone(shape)), under_torchrec(TablesAlone(shape), shape.batch)]
    ours, theirs = take_turns(steps, lambda: keyed_batch(shape.keys, *draw_ids(shape, RANKS)), 6)
    if dist.get_rank() == 0:
        spreads = map(harness.milliseconds, (ours, theirs))
        harness.print_row(f"`{name}`", *spreads, harness.ratio(theirs, ours))


def run_rank(names: list[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    for name in names:
        compare(name, SHAPES[name])
    dist.barrier()
    os._exit(0)  # tearing gloo down can deadlock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--megabits", type=int, default=1000, help="a second, in each direction")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        run_rank(arguments.shapes)
    harness.print_host()
    harness.print_row("shape", "our step, ms", "TorchRec's", "speed-up", header=True)
    program = [sys.executable, "-m", "benchmarks.two_hosts", "--shapes", *arguments.shapes]
    with two_hosts(arguments.megabits) as hosts:
        job = [f"MASTER_ADDR={hosts[0].address}", "MASTER_PORT=29500", f"WORLD_SIZE={RANKS}"]
        ranks = [
            subprocess.Popen(host.command(*job, "LOCAL_WORLD_SIZE=1", f"RANK={rank}", *program))
            for rank, host in enumerate(hosts)
        ]
        sys.exit(max(abs(rank.wait()) for rank in ranks))


if __name__ == "__main__":
    main()
