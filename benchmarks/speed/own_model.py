"""TorchRec's own DLRM under `shard` and under TorchRec, less its dense layers. Run by torchrun.

The dense layers are timed as a third contender: the same model, DDP and Adagrad, with a fixed
tensor in place of the lookup. Shapes and batches are those of `bench_kaggle`.
"""

import itertools
import os
import statistics
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks import harness
from benchmarks.table_shapes import RATE, stepper
from benchmarks.torchrec_models import CPU, keyed_batch, under_shard, under_torchrec
from benchmarks.torchrec_peer import torchrec_dlrm
from benchmarks.turns import take_turns
from shardwright.conf.compose import load_config
from shardwright.trainer.data.click.synthetic import SyntheticClicks

_TURNS = 70
_STEPS_A_TURN = 2  # short turns, so that a difference is of steps that met the same drift


class WithLoss(nn.Module):
    def __init__(self, dlrm: nn.Module) -> None:
        super().__init__()
        self.dlrm = dlrm

    def forward(self, batch: tuple[Tensor, Tensor, Any]) -> Tensor:
        labels, numeric, ids = batch
        return F.binary_cross_entropy_with_logits(self.dlrm(numeric, ids), labels)


class FixedVectors(nn.Module):
    """Stands in for DLRM's sparse part. Its output gets a gradient, as a lookup's does."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self._vectors = 0.01 * torch.randn(shape)

    def forward(self, ids: Any) -> Tensor:
        return self._vectors.detach().requires_grad_()


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    config = load_config(["+experiment=bench_kaggle"])
    data = SyntheticClicks(config.data, config.seed)
    names = [feature.name for feature in data.shape.features]
    samples = config.train.batch_size // dist.get_world_size()
    parts = itertools.count(dist.get_rank(), dist.get_world_size())

    def draw_batch() -> tuple[Tensor, Tensor, Any]:
        arrays = data.take(samples * next(parts) + np.arange(samples))[:4]
        labels, numeric, ids, lengths = map(torch.from_numpy, arrays)
        return labels, numeric, keyed_batch(names, ids, lengths.view(-1))

    ours, theirs, dense = (WithLoss(torchrec_dlrm(config, data.shape, CPU)) for _ in range(3))
    dense.dlrm.sparse_arch = FixedVectors(samples, len(names), config.model.dim)
    steps = [
        stepper(DistributedDataParallel(dense), [torch.optim.Adagrad(dense.parameters(), lr=RATE)]),
        under_shard(ours),
        under_torchrec(theirs, config.train.batch_size),
    ]
    dense_alone, *wholes = take_turns(steps, draw_batch, _TURNS, _STEPS_A_TURN)
    if dist.get_rank() == 0:
        outside = [statistics.median(np.subtract(whole, dense_alone)) for whole in wholes]
        titles = "step, ms", "outside the dense layers", "of TorchRec's"
        harness.print_row("TorchRec's DLRM", *titles, header=True)
        harness.print_row("its dense layers alone", harness.milliseconds(dense_alone), "", "")
        for name, whole, own in zip(
            ("under `shard`", "under TorchRec"), wholes, outside, strict=True
        ):
            share = f"{own / outside[-1]:.2f}"
            harness.print_row(name, harness.milliseconds(whole), f"{own * 1e3:.1f}", share)
    dist.barrier()
    os._exit(0)  # tearing gloo down can deadlock


if __name__ == "__main__":
    main()
