"""Stock TorchRec on the model and data that the trainer's overrides describe. Run by torchrun."""

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import get_default_sharders
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

from benchmarks.peer_training import train_peer
from shardwright.conf.schema import Config
from shardwright.trainer.data.click.rows import ClickShape


def distribute(
    model: nn.Module, bags: nn.Module, rate: float, batch: int, device: torch.device
) -> DistributedModelParallel:
    """`model` under TorchRec's own plan, with row-wise Adagrad fused into `bags`."""
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, bags.parameters(), {"lr": rate})
    size = dist.get_world_size()
    card_bytes = None if device.type == "cpu" else torch.accelerator.get_memory_info(device)[1]
    topology = Topology(world_size=size, compute_device=device.type, hbm_cap=card_bytes)
    planner = EmbeddingShardingPlanner(topology, batch_size=batch // size)
    plan = planner.collective_plan(model, get_default_sharders(), dist.group.WORLD)
    return DistributedModelParallel(model, device=device, plan=plan)


def keyed_batch(keys: list[str], ids: Tensor, lengths: Tensor) -> torchrec.KeyedJaggedTensor:
    return torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths)


def build(
    config: Config, shape: ClickShape, device: torch.device
) -> tuple[nn.Module, list[torch.optim.Optimizer]]:
    dim = config.model.dim
    tables = [
        torchrec.EmbeddingBagConfig(f.rows, dim, f.name, feature_names=[f.name])
        for f in shape.features
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    widths = [*config.model.bottom, dim], [*config.model.top, 1]
    model = DLRM(bags, shape.numeric, *widths, dense_device=device)
    model = distribute(model, bags, config.optim.tables.lr, config.train.batch_size, device)
    dense = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    return model, [torch.optim.Adagrad(dense, lr=config.optim.dense.lr)]


if __name__ == "__main__":
    train_peer(build, keyed_batch)
