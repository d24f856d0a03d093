"""DLRM's dot interaction."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


class DotInteraction(nn.Module):
    """From a [B, dim] vector and [B, features * dim] more: the first, and all pairs' products."""

    pairs: Tensor
    pair_of_cell: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        size = features + 1
        first, second = torch.triu_indices(size, size, 1)
        pair_of_cell = torch.full((size, size), len(first))  # the diagonal reads an appended zero
        pair_of_cell[first, second] = pair_of_cell[second, first] = torch.arange(len(first))
        self.register_buffer("pairs", first * size + second, persistent=False)
        self.register_buffer("pair_of_cell", pair_of_cell.view(-1), persistent=False)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        # Products of small matrices gain nothing from a narrower type.
        with torch.autocast(dense.device.type, enabled=False):
            dim = dense.shape[1]
            vectors = torch.cat([dense.float(), pooled.float()], 1).unflatten(1, (-1, dim))
            products = _PairProducts.apply(vectors, self.pairs, self.pair_of_cell)
            return torch.cat([dense, products.to(dense.dtype)], 1)


class _PairProducts(torch.autograd.Function):
    """The Gram matrix is symmetric, so backward needs one product where autograd would make two."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, pairs: Tensor, pair_of_cell: Tensor) -> Tensor:
        ctx.save_for_backward(vectors, pair_of_cell)
        return torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, pairs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        vectors, pair_of_cell = ctx.saved_tensors
        count, size, _ = vectors.shape
        cells = F.pad(gradient, (0, 1)).index_select(1, pair_of_cell)
        return torch.bmm(cells.view(count, size, size), vectors), None, None
