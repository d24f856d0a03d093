"""An fp32 number as two halves: the upper one is a bf16 number, the lower one keeps the rest."""

import torch
from torch import Tensor


def split(values: Tensor) -> tuple[Tensor, Tensor]:
    """The upper 16 bits as bf16, and the lower 16 as int16, both in the shape of `values`."""
    bits = values.contiguous().view(torch.int32)
    return (bits >> 16).to(torch.int16).view(torch.bfloat16), bits.to(torch.int16)


def join(upper: Tensor, lower: Tensor) -> Tensor:
    """The fp32 numbers that `split` took apart."""
    joined = upper.float()
    joined.view(torch.int32).bitwise_or_(lower.to(torch.int32).bitwise_and_(0xFFFF))
    return joined
