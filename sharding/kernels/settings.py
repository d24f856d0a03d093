"""Every table optimizer as one formula, which our C and Triton kernels apply.

g = gradient + decay * w
m = momentum * m + momentum_gain * g        where there is such a state
v = squares_kept * v + squares_gain * g**2  likewise; row-wise, with the row's sum of g**2
d = (gradient_share * g + momentum_share * m) / (sqrt(v) + eps) + decoupled_decay * w
w = w - rate * d                            for LAMB, with the rate times the trust ratio
"""

import math
from typing import NamedTuple

from shardwright.sharding.tables.table import Table


class Settings(NamedTuple):
    """One step of one table. Without a state v, the divisor is `eps`."""

    every_row: float  # 0 moves only the rows that have a gradient
    rate: float
    eps: float = 1
    decay: float = 0
    decoupled_decay: float = 0
    momentum: float = 0
    momentum_gain: float = 0
    gradient_share: float = 1
    momentum_share: float = 0
    squares_kept: float = 1
    squares_gain: float = 1


def settings_of(table: Table) -> Settings:
    """The step under way of the table's rule in optim/rules.py."""
    assert table.optimizer is not None
    group = table.group
    every_row = table.moves_all_rows
    rate = table.rate
    decay = group["weight_decay"]
    if "betas" in group:
        beta1, beta2 = group["betas"]
        root_correction = math.sqrt(1 - beta2**table.steps)
        like_sparse_adam = table.rule == "adam" and table.optimizer.lazy
        decoupled = table.rule == "lamb" or group["decoupled_weight_decay"]
        return Settings(
            every_row,
            rate,
            eps=group["eps"] if like_sparse_adam else group["eps"] * root_correction,
            decay=0 if decoupled else decay,
            decoupled_decay=decay if decoupled else 0,
            momentum=beta1,
            momentum_gain=1 - beta1,
            gradient_share=0,
            momentum_share=root_correction / (1 - beta1**table.steps),
            squares_kept=beta2,
            squares_gain=1 - beta2,
        )
    if "momentum_buffer" in table.state_names:
        return Settings(
            every_row,
            rate,
            decay=decay,
            momentum=group["momentum"],
            momentum_gain=1 if table.steps == 1 else 1 - group["dampening"],
            gradient_share=1 if group["nesterov"] else 0,
            momentum_share=group["momentum"] if group["nesterov"] else 1,
        )
    squares_gain = 1 / table.dim if table.rule == "rowwise_adagrad" else 1
    eps = 1 if table.rule == "sgd" else group["eps"]
    return Settings(every_row, rate, eps, decay, squares_gain=squares_gain)
