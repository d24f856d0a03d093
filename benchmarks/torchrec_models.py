"""Models made of TorchRec's modules, and their steps under `shard` and under TorchRec itself.

Tables have row-wise Adagrad, and the rest Adagrad. Each side uses its own planner.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import get_default_sharders
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.optim.optimizers import in_backward_optimizer_filter

import shardwright as sw
from benchmarks.table_shapes import RATE, Shape, Step, stepper

CPU = torch.device("cpu")


def meta_bags(
    keys: Sequence[str], rows: Sequence[int], dim: int
) -> torchrec.EmbeddingBagCollection:
    """A table for each key, with no memory yet."""
    tables = [
        torchrec.EmbeddingBagConfig(height, dim, key, feature_names=[key])
        for key, height in zip(keys, rows, strict=True)
    ]
    return torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))


def keyed_batch(keys: list[str], ids: Tensor, lengths: Tensor) -> torchrec.KeyedJaggedTensor:
    return torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths)


class TablesAlone(nn.Module):
    """An `EmbeddingBagCollection` and a linear layer. It returns a loss."""

    def __init__(self, shape: Shape, device: torch.device = CPU) -> None:
        super().__init__()
        self.bags = meta_bags(shape.keys, [shape.rows] * shape.tables, shape.dim)
        self.head = nn.Linear(shape.tables * shape.dim, 1, device=device)

    def forward(self, batch: torchrec.KeyedJaggedTensor) -> Tensor:
        return self.head(self.bags(batch).values()).square().mean()


def distribute(
    model: nn.Module, rate: float, batch: int, device: torch.device
) -> DistributedModelParallel:
    """`model` under TorchRec's own plan, with row-wise Adagrad fused into its tables."""
    (bags,) = (m for m in model.modules() if isinstance(m, torchrec.EmbeddingBagCollection))
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, bags.parameters(), {"lr": rate})
    size = dist.get_world_size()
    card_bytes = None if device.type == "cpu" else torch.accelerator.get_memory_info(device)[1]
    topology = Topology(world_size=size, compute_device=device.type, hbm_cap=card_bytes)
    planner = EmbeddingShardingPlanner(topology, batch_size=batch // size)
    plan = planner.collective_plan(model, get_default_sharders(), dist.group.WORLD)
    return DistributedModelParallel(model, device=device, plan=plan)


def unfused_parameters(model: DistributedModelParallel) -> list[Tensor]:
    return [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]


def under_torchrec(model: nn.Module, batch: int, device: torch.device = CPU) -> Step:
    """`batch` is that of all ranks."""
    wrapped = distribute(model, RATE, batch, device)
    return stepper(wrapped, [torch.optim.Adagrad(unfused_parameters(wrapped), lr=RATE)])


def under_shard(model: nn.Module) -> Step:
    model = sw.shard(model, optimizer=sw.TableOptimizer("rowwise_adagrad", lr=RATE))
    dense = torch.optim.Adagrad(sw.dense_parameters(model), lr=RATE)
    return stepper(DistributedDataParallel(model), [sw.get_fused_optimizers(model), dense])
