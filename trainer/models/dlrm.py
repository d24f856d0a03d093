"""DLRM (Naumov et al., 2019)."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from shardwright.sharding.collection import EmbeddingBagCollection
from shardwright.sharding.jagged import JaggedBatch
from shardwright.trainer.models.interaction import DotInteraction


class Dlrm(nn.Module):
    """Maps numeric features and bags of ids to one logit a sample.

    `bottom` and `top` are the widths of the two MLPs, inputs and outputs included.
    """

    def __init__(
        self,
        embeddings: EmbeddingBagCollection,
        bottom: Sequence[int],
        top: Sequence[int],
        positive_rate: float = 0.5,
    ) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.bottom = _mlp(bottom)
        self.interaction = DotInteraction(len(embeddings.feature_names))
        self.top = _mlp(top[:-1])
        self.output = nn.Linear(top[-2], top[-1])
        # Starting at the base rate keeps the first steps from being spent on finding it.
        rate = min(max(positive_rate, 1e-4), 1 - 1e-4)
        nn.init.constant_(self.output.bias, math.log(rate / (1 - rate)))

    def forward(self, numeric: Tensor, ids: JaggedBatch) -> Tensor:
        if not numeric.shape[1]:  # the bottom MLP then learns one vector for all samples
            numeric = torch.ones(len(numeric), 1, device=numeric.device)
        # Bottom first: its backward then runs while the tables' gradients travel.
        dense = self.bottom(numeric.to(self.output.weight.dtype))
        logits: Tensor = self.output(self.top(self.interaction(dense, self.embeddings(ids))))
        return logits.squeeze(1).float()


def _mlp(widths: Sequence[int]) -> nn.Sequential:
    layers = ((nn.Linear(*pair), nn.ReLU(inplace=True)) for pair in pairwise(widths))
    return nn.Sequential(*(module for layer in layers for module in layer))
