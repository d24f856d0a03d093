"""DLRM (Naumov et al., 2019), which with a cross network for its interaction is DCNv2."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.trainer.models.mlp import Mlp


class Dlrm(nn.Module):
    """Maps numeric features and bags of ids to one logit a sample.

    `bottom` and `top` are the widths of the two MLPs, inputs and outputs included. Without
    `use_extension`, it runs on plain torch ops alone.
    """

    def __init__(
        self,
        embeddings: EmbeddingBagCollection,
        bottom: Sequence[int],
        interaction: nn.Module,
        top: Sequence[int],
        positive_rate: float = 0.5,
        *,
        use_extension: bool = True,
    ) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.bottom = Mlp(bottom, use_extension=use_extension)
        self.interaction = interaction
        self.top = Mlp(top[:-1], use_extension=use_extension)
        self.output = nn.Linear(top[-2], top[-1])
        # Products of two fresh embeddings are near 0. Products with a bottom vector that is not
        # give each id a direct effect from the first step, which matters on small data.
        nn.init.constant_(self.bottom[-1].get_parameter("bias"), 2 / math.sqrt(bottom[-1]))
        # Starting at the base rate keeps the first steps from being spent on finding it.
        rate = min(max(positive_rate, 1e-4), 1 - 1e-4)
        nn.init.constant_(self.output.bias, math.log(rate / (1 - rate)))

    def forward(self, numeric: Tensor, ids: JaggedBatch) -> Tensor:
        """From `numeric` [B, columns] and B bags a feature, to [B] logits in fp32."""
        # The vectors travel while the bottom MLP runs, and their gradients during its backward.
        pooled = self.embeddings.start(ids)
        return self.logits(self.bottom_vectors(numeric), pooled.wait())

    def bottom_vectors(self, numeric: Tensor) -> Tensor:
        """From [B, columns] to [B, dim]."""
        if not numeric.shape[1]:  # the bottom MLP then learns one vector for all samples
            numeric = torch.ones(numeric.shape[0], 1, device=numeric.device)
        vectors: Tensor = self.bottom(numeric.to(self.output.weight.dtype))
        return vectors

    def logits(self, bottom_vectors: Tensor, pooled: Tensor) -> Tensor:
        """From [B, dim] and the features' [B, features * dim], to [B] in fp32."""
        logits: Tensor = self.output(self.top(self.interaction(bottom_vectors, pooled)))
        return logits.squeeze(1).float()
