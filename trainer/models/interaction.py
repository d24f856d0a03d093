"""DLRM's dot interaction."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwright.sharding.eager import runs_eagerly
from shardwright.trainer.models.cpu_kernels import dense as cpu_kernels


class DotInteraction(nn.Module):
    """A sample's dense vector, followed by the dot product of each pair of its vectors.

    It takes the dense vector and the features' vectors side by side, all of one width.

    >>> sw.DotInteraction()(torch.zeros(2, 16), torch.zeros(2, 3 * 16)).shape
    torch.Size([2, 22])

    Args:
        use_extension: whether it may run on our C kernel for the CPU, where that is built.
    """

    def __init__(self, *, use_extension: bool = True) -> None:
        super().__init__()
        self.use_extension = use_extension

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """From [B, dim] and [B, features * dim] to [B, dim + features * (features + 1) / 2]."""
        # Always in fp32: products of small matrices gain nothing from a narrower type.
        interact = _interact_on_cpu if self.use_extension and dense.is_cpu else _interact
        return interact(dense.float(), pooled.float()).to(dense.dtype)


@runs_eagerly
def _interact_on_cpu(dense: Tensor, pooled: Tensor) -> Tensor:
    """With the C kernel, if it serves. The compiler cannot trace a call that takes addresses."""
    if not cpu_kernels.serves(dense):
        return _interact(dense, pooled)
    output: Tensor = _InteractionFunction.apply(dense.contiguous(), pooled.contiguous())
    return output


def _interact(dense: Tensor, pooled: Tensor) -> Tensor:
    count = 1 + pooled.shape[1] // dense.shape[1]
    vectors = torch.cat([dense, pooled], 1).view(dense.shape[0], count, dense.shape[1])
    first, second = torch.triu_indices(count, count, 1, device=dense.device)
    with torch.autocast(dense.device.type, enabled=False):
        products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
    pairs = products.index_select(1, first * count + second)
    return torch.cat([dense, pairs], 1)


@runs_eagerly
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
