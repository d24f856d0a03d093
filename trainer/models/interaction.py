"""DLRM's dot interaction."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwright.trainer.models.cpu_kernels import dense as cpu_kernels


class DotInteraction(nn.Module):
    """A sample's dense vector, followed by the dot product of each pair of its vectors.

    With `use_extension`, it uses the C kernel where that is available.
    """

    def __init__(self, *, use_extension: bool = True) -> None:
        super().__init__()
        self._use_extension = use_extension

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """From [B, dim] and [B, features * dim] to [B, dim + features * (features + 1) / 2]."""
        # Always in fp32: products of small matrices gain nothing from a narrower type.
        dtype = dense.dtype
        dense = dense.float()
        pooled = pooled.float()
        if self._use_extension and cpu_kernels.serves(dense):
            output: Tensor = _InteractionFunction.apply(dense.contiguous(), pooled.contiguous())
            return output.to(dtype)
        count = 1 + pooled.shape[1] // dense.shape[1]
        vectors = torch.cat([dense, pooled], 1).view(dense.shape[0], count, dense.shape[1])
        first, second = torch.triu_indices(count, count, 1, device=dense.device)
        with torch.autocast(dense.device.type, enabled=False):
            products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
        pairs = products.index_select(1, first * count + second)
        return torch.cat([dense, pairs], 1).to(dtype)


class _InteractionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, pooled: Tensor) -> Tensor:
        ctx.save_for_backward(dense, pooled)
        return cpu_kernels.interact(dense, pooled)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        dense, pooled = ctx.saved_tensors
        return cpu_kernels.interact_backward(dense, pooled, gradient.contiguous())
