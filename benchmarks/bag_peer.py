"""DLRM in plain PyTorch on one rank: the peer on a host where TorchRec does not import.

All tables lie in one `nn.EmbeddingBag` with sparse gradients, so a lookup is one call. They learn
by SGD, which is torch's cheapest sparse update: it has no row-wise Adagrad.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import shardwright as sw
from benchmarks.peer_training import train_peer
from shardwright.conf.schema import Config
from shardwright.trainer.data.click.rows import ClickShape
from shardwright.trainer.models.interaction import DotInteraction
from shardwright.trainer.models.mlp import Mlp


class SparseBags(nn.Module):
    """Maps a `JaggedBatch` with a key for each table to [samples, tables * dim]."""

    def __init__(self, rows: Sequence[int], dim: int, device: torch.device) -> None:
        super().__init__()
        self.bag = nn.EmbeddingBag(sum(rows), dim, mode="sum", sparse=True, device=device)
        nn.init.uniform_(self.bag.weight, -0.01, 0.01)
        self.first_rows = torch.tensor([0, *rows[:-1]]).cumsum(0).to(device)

    def forward(self, batch: sw.JaggedBatch) -> Tensor:
        ids, lengths, tables = batch.values(), batch.lengths(), len(self.first_rows)
        ids_by_table = lengths.view(tables, -1).sum(1)
        rows = ids + self.first_rows.repeat_interleave(ids_by_table, output_size=len(ids))
        pooled = self.bag(rows, lengths.cumsum(0) - lengths)
        return pooled.view(tables, batch.stride(), -1).transpose(0, 1).flatten(1)


class Dlrm(nn.Module):
    def __init__(self, config: Config, shape: ClickShape, device: torch.device) -> None:
        super().__init__()
        dim, count = config.model.dim, len(shape.features)
        self.bags = SparseBags([feature.rows for feature in shape.features], dim, device)
        self.bottom = Mlp([shape.numeric, *config.model.bottom, dim], use_extension=False)
        self.interaction = DotInteraction(use_extension=False)
        self.top = nn.Sequential(
            Mlp([dim + count * (count + 1) // 2, *config.model.top], use_extension=False),
            nn.Linear(config.model.top[-1], 1),
        )

    def forward(self, numeric: Tensor, ids: sw.JaggedBatch) -> Tensor:
        return self.top(self.interaction(self.bottom(numeric), self.bags(ids)))


def build(
    config: Config, shape: ClickShape, device: torch.device
) -> tuple[nn.Module, list[torch.optim.Optimizer]]:
    model = Dlrm(config, shape, device).to(device)
    dense = [*model.bottom.parameters(), *model.top.parameters()]
    return model, [
        torch.optim.SGD(model.bags.parameters(), lr=config.optim.tables.lr),
        torch.optim.Adagrad(dense, lr=config.optim.dense.lr),
    ]


if __name__ == "__main__":
    train_peer(build, sw.JaggedBatch)
