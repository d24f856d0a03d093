"""DCNv2's cross network, in its low-rank form (Wang et al., 2021)."""

import torch
from torch import Tensor, nn


class CrossInteraction(nn.Module):
    """DCNv2's cross network: from a sample's vectors side by side, x0, each layer makes
    x0 * (U V x + b) + x.

    >>> sw.CrossInteraction(64, layers=2, rank=8)(torch.zeros(2, 16), torch.zeros(2, 48)).shape
    torch.Size([2, 64])

    Args:
        width: of x0, which is the dense vector and then the features' vectors.
        layers: how many such layers follow one another.
        rank: the width between V and U.
    """

    def __init__(self, width: int, layers: int, rank: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Linear(width, rank, bias=False) for _ in range(layers))
        self.up = nn.ModuleList(nn.Linear(rank, width) for _ in range(layers))
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.xavier_normal_(parameter)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """From [B, dim] and [B, width - dim] to [B, width]."""
        x0 = torch.cat([dense, pooled.to(dense.dtype)], 1)
        x = x0
        for down, up in zip(self.down, self.up, strict=True):
            x = torch.addcmul(x, x0, up(down(x)))
        return x
