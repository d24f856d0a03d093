"""The update rules for tables, in plain torch ops.

A rule takes all tables that use it, so that what must be known over a whole row or table costs one
collective. Such a rule also gets the shards whose gradients a kernel holds, and launches that.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.optim.moments import bias_corrections, update_moments
from shardwright.sharding.optim.moving_rows import Block, all_blocks, blocks_of
from shardwright.sharding.optim.table_lamb import lamb
from shardwright.sharding.optim.whole_rows import whole_row_squares
from shardwright.sharding.tables.joint import joint_gradients
from shardwright.sharding.tables.table import Shard, Table


def _sgd(tables: Sequence[Table], shards: Sequence[Shard], comm: Communicator) -> None:
    for block in all_blocks(shards):
        table = block.shard.table
        group = table.group
        direction = block.decayed_gradient()
        if "momentum_buffer" in block.shard.views:
            gradient_share = 1 if table.steps == 1 else 1 - group["dampening"]
            buffer = block.read("momentum_buffer").mul_(group["momentum"])
            block.write("momentum_buffer", buffer.add_(direction, alpha=gradient_share))
            if group["nesterov"]:
                direction = direction.add(buffer, alpha=group["momentum"])
            else:
                direction = buffer
        block.write("weight", block.read("weight").add_(direction, alpha=-table.rate))


def _adagrad_step(block: Block, gradient: Tensor, squares: Tensor) -> None:
    """Add `squares` to the state, and apply `gradient` [block rows, shard width].

    `squares` has the gradient's shape, or [block rows, 1] for row-wise Adagrad.
    """
    table = block.shard.table
    state_sum = block.read("sum").add_(squares)
    block.write("sum", state_sum)
    denominator = state_sum.sqrt().add_(table.group["eps"])
    weights = block.read("weight").addcdiv_(gradient, denominator, value=-table.rate)
    block.write("weight", weights)


def _adagrad(tables: Sequence[Table], shards: Sequence[Shard], comm: Communicator) -> None:
    for block in all_blocks(shards):
        gradient = block.decayed_gradient()
        _adagrad_step(block, gradient, gradient.square())


def _rowwise_adagrad(tables: Sequence[Table], shards: Sequence[Shard], comm: Communicator) -> None:
    joints, others = joint_gradients(shards)
    split_squares = whole_row_squares(tables, joints)
    for joint in joints:
        joint.update(split_squares)
    for shard in others:
        offset = 0
        for block in blocks_of(shard):
            gradient = block.decayed_gradient()
            if shard in split_squares:
                squares = split_squares[shard][offset : offset + len(gradient)]
                offset += len(gradient)
            else:
                squares = gradient.square().sum(1)
            _adagrad_step(block, gradient, (squares / shard.table.dim).unsqueeze(1))


def _adam(tables: Sequence[Table], shards: Sequence[Shard], comm: Communicator) -> None:
    for block in all_blocks(shards):
        table = block.shard.table
        group = table.group
        assert table.optimizer is not None
        decoupled = group["decoupled_weight_decay"]
        gradient = block.gradient if decoupled else block.decayed_gradient()
        exp_avg, exp_avg_sq = update_moments(block, gradient)
        correction1, correction2_sqrt = bias_corrections(table)
        # SparseAdam adds eps before it corrects the root, and Adam after.
        eps = group["eps"] if table.optimizer.lazy else group["eps"] * correction2_sqrt
        denominator = exp_avg_sq.sqrt().add_(eps)
        lr = table.rate
        weights = block.read("weight")
        if decoupled:
            weights.mul_(1 - lr * group["weight_decay"])
        weights.addcdiv_(exp_avg, denominator, value=-lr * correction2_sqrt / correction1)
        block.write("weight", weights)


# A rule takes the tables that step, the same on all ranks, the local shards to update, and the
# communicator of all those tables' ranks.
RULES: dict[str, Callable[[Sequence[Table], Sequence[Shard], Communicator], None]] = {
    "sgd": _sgd,
    "adagrad": _adagrad,
    "rowwise_adagrad": _rowwise_adagrad,
    "adam": _adam,
    "lamb": lamb,
}
