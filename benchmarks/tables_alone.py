"""One unchanged model under `shard` and under TorchRec's `DistributedModelParallel`, on 2 ranks.

The model is TorchRec's `EmbeddingBagCollection` and a linear layer, with 4M rows in all, skewed ids
and row-wise Adagrad. Each side has its own planner. Both take turns in the same processes.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from benchmarks import harness
from benchmarks.hosts import two_hosts
from benchmarks.table_shapes import RATE, SHAPES, Shape, Step, draw_ids, stepper
from benchmarks.torchrec_peer import distribute, keyed_batch

RANKS = 2
TURNS, STEPS_A_TURN = 6, 6


class Model(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(shape.rows, shape.dim, f"t{number}", feature_names=[key])
            for number, key in enumerate(shape.keys)
        ]
        self.bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.head = nn.Linear(shape.tables * shape.dim, 1)

    def forward(self, batch: torchrec.KeyedJaggedTensor) -> torch.Tensor:
        return self.head(self.bags(batch).values()).square().mean()


def draw_batch(shape: Shape) -> torchrec.KeyedJaggedTensor:
    return keyed_batch(shape.keys, *draw_ids(shape, RANKS))


def ours(shape: Shape) -> Step:
    model = sw.shard(Model(shape), optimizer=sw.TableOptimizer("rowwise_adagrad", lr=RATE))
    dense = torch.optim.Adagrad(model.head.parameters(), lr=RATE)
    return stepper(DistributedDataParallel(model), [sw.get_fused_optimizers(model), dense])


def theirs(shape: Shape, device: torch.device) -> Step:
    model = Model(shape)
    model.head.to(device)
    wrapped = distribute(model, model.bags, RATE, shape.batch, device)
    return stepper(wrapped, [torch.optim.Adagrad(model.head.parameters(), lr=RATE)])


def time_shape(shape: Shape) -> list[list[float]]:
    """The seconds of our steps and of TorchRec's. Warm-up steps are left out."""
    contenders = [ours(shape), theirs(shape, torch.device("cpu"))]
    seconds: list[list[float]] = [[], []]
    for turn in range(TURNS + 1):
        for step, own in zip(contenders, seconds, strict=True):
            batches = [draw_batch(shape) for _ in range(STEPS_A_TURN + 1)]
            dist.barrier()
            for number, batch in enumerate(batches):
                started = time.perf_counter()
                step(batch)
                if turn and number:
                    own.append(time.perf_counter() - started)
    return seconds


def run_rank(names: list[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    for name in names:
        both = time_shape(SHAPES[name])
        if dist.get_rank() == 0:
            quartiles = [statistics.quantiles(s * 1e3 for s in seconds) for seconds in both]
            cells = [f"{middle:.1f} ({low:.1f} to {high:.1f})" for low, middle, high in quartiles]
            harness.print_row(f"`{name}`", *cells, f"{quartiles[1][1] / quartiles[0][1]:.2f}x")
    dist.barrier()
    os._exit(0)  # tearing gloo down can deadlock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--megabits", type=int, help="two hosts with this link; needs root")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        run_rank(arguments.shapes)
    harness.print_host()
    harness.print_row("shape", "our step, ms", "TorchRec's", "speed-up", header=True)
    program = [sys.executable, "-m", "benchmarks.tables_alone", "--shapes", *arguments.shapes]
    with two_hosts(arguments.megabits) if arguments.megabits else nullcontext() as hosts:
        address = hosts[0].address if hosts else "127.0.0.1"
        job = [f"MASTER_ADDR={address}", "MASTER_PORT=29500", f"WORLD_SIZE={RANKS}"]
        job.append(f"LOCAL_WORLD_SIZE={1 if hosts else RANKS}")
        ranks = []
        for rank in range(RANKS):
            words = [*job, f"RANK={rank}", *program]
            ranks.append(
                subprocess.Popen(hosts[rank].command(*words) if hosts else ["env", *words])
            )
        sys.exit(max(abs(rank.wait()) for rank in ranks))


if __name__ == "__main__":
    main()
