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
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import get_default_sharders
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

import shardwright as sw
from benchmarks import harness
from benchmarks.hosts import two_hosts

ALL_ROWS, RATE, RANKS = 4_000_000, 0.05, 2
TURNS, STEPS_A_TURN = 6, 6

Step = Callable[[torchrec.KeyedJaggedTensor], None]


class Shape(NamedTuple):
    tables: int
    dim: int
    ids_a_bag: int
    batch: int  # of all ranks


SHAPES = {
    "one_id": Shape(tables=26, dim=64, ids_a_bag=1, batch=2048),
    "long_bags": Shape(tables=26, dim=64, ids_a_bag=20, batch=2048),
    "many_tables": Shape(tables=400, dim=16, ids_a_bag=2, batch=512),
}


class Model(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(
                ALL_ROWS // shape.tables, shape.dim, f"t{number}", feature_names=[f"f{number}"]
            )
            for number in range(shape.tables)
        ]
        self.bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.head = nn.Linear(shape.tables * shape.dim, 1)

    def forward(self, batch: torchrec.KeyedJaggedTensor) -> torch.Tensor:
        return self.head(self.bags(batch).values()).square().mean()


def draw_batch(shape: Shape) -> torchrec.KeyedJaggedTensor:
    """An id's popularity rank is log-uniform, and ranks are scattered over the table."""
    rows = ALL_ROWS // shape.tables
    lengths = torch.full((shape.tables * shape.batch // RANKS,), shape.ids_a_bag, dtype=torch.int32)
    popularity = (rows ** torch.rand(int(lengths.sum()), dtype=torch.float64)).long()
    keys = [f"f{number}" for number in range(shape.tables)]
    return torchrec.KeyedJaggedTensor(keys, popularity * 1_000_003 % rows, lengths=lengths)


def stepper(model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> Step:
    def step(batch: torchrec.KeyedJaggedTensor) -> None:
        model(batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def ours(shape: Shape) -> Step:
    model = sw.shard(Model(shape), optimizer=sw.TableOptimizer("rowwise_adagrad", lr=RATE))
    dense = torch.optim.Adagrad(model.head.parameters(), lr=RATE)
    return stepper(DistributedDataParallel(model), [sw.get_fused_optimizers(model), dense])


def theirs(shape: Shape) -> Step:
    model = Model(shape)
    _apply_optimizer_in_backward(
        torchrec.optim.RowWiseAdagrad, model.bags.parameters(), {"lr": RATE}
    )
    topology = Topology(world_size=RANKS, compute_device="cpu")
    planner = EmbeddingShardingPlanner(topology, batch_size=shape.batch // RANKS)
    plan = planner.collective_plan(model, get_default_sharders(), dist.group.WORLD)
    wrapped = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan)
    return stepper(wrapped, [torch.optim.Adagrad(model.head.parameters(), lr=RATE)])


def time_shape(shape: Shape) -> list[list[float]]:
    """The seconds of our steps and of TorchRec's. Warm-up steps are left out."""
    contenders = [ours(shape), theirs(shape)]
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
