"""A model of your own, under the trainer. In this folder:

    shardwright plan model._target_=own_model.Ranker +model.hidden=32 cluster.world_size=2
    shardwright train model._target_=own_model.Ranker +model.hidden=32 cluster.world_size=2 \\
        run_dir=runs/own train.max_steps=100
    shardwright train model._target_=own_model.Ranker +model.hidden=32 cluster.world_size=3 \\
        run_dir=runs/own train.max_steps=200
    shardwright export model._target_=own_model.Ranker run_dir=runs/own

The second run resumes the first. Add data=table and its keys to train on your files.
"""

import torch
from torch import nn

import shardwright as sw


class Ranker(nn.Module):
    """The features' vectors attend to each other, and an MLP reads them beside the numbers."""

    def __init__(self, features: sw.ModelFeatures, dim: int = 16, hidden: int = 64):
        super().__init__()
        self.dim = dim
        self.bags = sw.EmbeddingBagCollection(features.tables(dim))
        self.queries = nn.Linear(dim, dim)
        self.mlp = sw.Mlp([features.numeric + len(features.ids) * dim, hidden, hidden])
        self.output = nn.Linear(hidden, len(features.labels))

    def forward(self, batch: sw.ModelBatch) -> torch.Tensor:
        vectors = self.bags(batch.ids).unflatten(1, (-1, self.dim))  # [B, features, dim]
        attention = (self.queries(vectors) @ vectors.mT).softmax(2)
        vectors = vectors + attention @ vectors
        hidden = self.mlp(torch.cat([batch.numeric, vectors.flatten(1)], 1))
        return self.output(hidden)  # [B, labels]
