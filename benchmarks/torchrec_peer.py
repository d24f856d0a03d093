"""Stock TorchRec on the model and data that the trainer's overrides describe. Run by torchrun."""

import torch
from torch import nn
from torchrec.models.dlrm import DLRM

from benchmarks.peer_training import train_peer
from benchmarks.torchrec_models import distribute, keyed_batch, meta_bags, unfused_parameters
from shardwright.conf.schema import Config
from shardwright.trainer.data.click.rows import ClickShape


def torchrec_dlrm(config: Config, shape: ClickShape, device: torch.device) -> DLRM:
    """Its tables are on the meta device."""
    dim = config.model.dim
    bags = meta_bags([f.name for f in shape.features], [f.rows for f in shape.features], dim)
    widths = [*config.model.bottom, dim], [*config.model.top, 1]
    return DLRM(bags, shape.numeric, *widths, dense_device=device)


def build(
    config: Config, shape: ClickShape, device: torch.device
) -> tuple[nn.Module, list[torch.optim.Optimizer]]:
    model = torchrec_dlrm(config, shape, device)
    model = distribute(model, config.optim.tables.lr, config.train.batch_size, device)
    return model, [torch.optim.Adagrad(unfused_parameters(model), lr=config.optim.dense.lr)]


if __name__ == "__main__":
    train_peer(build, keyed_batch)
