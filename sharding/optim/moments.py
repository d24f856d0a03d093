"""What Adam and LAMB have in common."""

import math

from torch import Tensor

from shardwright.sharding.optim.moving_rows import Block
from shardwright.sharding.tables.table import Table


def update_moments(block: Block, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Add `gradient` to Adam's two moments, and return them. All are [block rows, shard width]."""
    beta1, beta2 = block.shard.table.group["betas"]
    exp_avg = block.read("exp_avg").lerp_(gradient, 1 - beta1)
    exp_avg_sq = block.read("exp_avg_sq").mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    block.write("exp_avg", exp_avg)
    block.write("exp_avg_sq", exp_avg_sq)
    return exp_avg, exp_avg_sq


def bias_corrections(table: Table) -> tuple[float, float]:
    """Adam's bias corrections: of `exp_avg`, and of the square root of `exp_avg_sq`."""
    beta1, beta2 = table.group["betas"]
    return 1 - beta1**table.steps, math.sqrt(1 - beta2**table.steps)
