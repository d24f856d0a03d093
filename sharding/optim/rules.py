"""The update rules for tables, in plain torch ops.

A rule takes all tables that use it, so that what must be known over a whole row or table costs one
collective.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.tables.table import Index, Shard, Table

_BLOCK_VALUES = 2**18  # temporaries of this size stay in cache


class _Block(NamedTuple):
    """Some rows of a shard, and their gradient, which must not be changed.

    `read` and `write` work on [block rows, shard width], or [block rows, 1] for row-wise state.
    """

    shard: Shard
    rows: Index
    gradient: Tensor  # [block rows, shard width]

    def read(self, name: str) -> Tensor:
        return self.shard.read(name, self.rows)

    def write(self, name: str, values: Tensor) -> None:
        self.shard.write(name, self.rows, values)

    def decayed_gradient(self) -> Tensor:
        """The gradient plus L2 weight decay: [block rows, shard width]."""
        decay = self.shard.table.group["weight_decay"]
        return self.gradient.add(self.read("weight"), alpha=decay) if decay else self.gradient


def _blocks(shard: Shard) -> Iterator[_Block]:
    """The rows of `shard` that this step moves, in blocks of about `_BLOCK_VALUES` values."""
    table = shard.table
    height, width = shard.weight.shape
    assert table.optimizer is not None
    rows, values = shard.gradient.as_rows()  # [touched rows], [touched rows, width]
    if len(rows) == height:
        for span in row_blocks(height, width, _BLOCK_VALUES):
            yield _Block(shard, span, values[span])
    elif not table.optimizer.moves_all_rows(table.group):
        for span in row_blocks(len(rows), width, _BLOCK_VALUES):
            yield _Block(shard, rows[span], values[span])
    else:  # rows that were not looked up move too, with a gradient of zero
        for span in row_blocks(height, width, _BLOCK_VALUES):
            bounds = rows.new_tensor([span.start, span.stop])
            first, end = torch.searchsorted(rows, bounds).tolist()
            gradient = values.new_zeros(span.stop - span.start, width)
            gradient.index_copy_(0, rows[first:end] - span.start, values[first:end])
            yield _Block(shard, span, gradient)


def _all_blocks(shards: Sequence[Shard]) -> Iterator[_Block]:
    for shard in shards:
        yield from _blocks(shard)


def _sgd(tables: Sequence[Table], shards: Sequence[Shard], comm: Communicator) -> None:
    for block in _all_blocks(shards):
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
        block.write("weight", block.read("weight").add_(direction, alpha=-table.learning_rate()))


def _adagrad_step(block: _Block, gradient: Tensor, squares: Tensor) -> None:
    """Add `squares` to the state, and apply `gradient` [block rows, shard width].

    `squares` has the gradient's shape, or [block rows, 1] for row-wise Adagrad.
    """
    table = block.shard.table
    state_sum = block.read("sum").add_(squares)
    block.write("sum", state_sum)
    denominator = state_sum.sqrt().add_(table.group["eps"])
    weights = block.read("weight").addcdiv_(gradient, denominator, value=-table.learning_rate())
    block.write("weight", weights)


def _adagrad(tables: Sequence[Table], shards: Sequence[Shard], comm: Communicator) -> None:
    for block in _all_blocks(shards):
        gradient = block.decayed_gradient()
        _adagrad_step(block, gradient, gradient.square())


def _rowwise_adagrad(tables: Sequence[Table], shards: Sequence[Shard], comm: Communicator) -> None:
    whole_row_squares = _whole_row_squares(tables, comm)
    for shard in shards:
        offset = 0
        for block in _blocks(shard):
            gradient = block.decayed_gradient()
            if shard in whole_row_squares:
                squares = whole_row_squares[shard][offset : offset + len(gradient)]
                offset += len(gradient)
            else:
                squares = gradient.square().sum(1)
            _adagrad_step(block, gradient, (squares / shard.table.dim).unsqueeze(1))


def _whole_row_squares(tables: Sequence[Table], comm: Communicator) -> dict[Shard, Tensor]:
    """For local shards narrower than their table, the squared gradient summed over each whole row.

    Each result is [rows that the step moves]. A stripe is the shards that hold the same rows. They
    saw the same ids, so they list the same rows. Collective if any table is split by columns.
    """
    stripes = [
        (table, stripe) for table in tables if table.needs_whole_rows for stripe in table.stripes
    ]
    if not stripes:
        return {}
    any_double = any(table.dtype == torch.float64 for table in tables)
    # `empty` leads each cat, which then has an input and the same dtype on every rank.
    empty = torch.empty(0, dtype=torch.float64 if any_double else torch.float32, device=comm.device)

    outgoing: list[list[Tensor]] = [[] for _ in range(comm.size)]  # by destination rank
    local_stripes: list[tuple[list[Shard], list[int]]] = []  # local shards, and the stripe's ranks
    for table, stripe in stripes:
        local_shards = [
            table.shards[placement] for placement in stripe if placement.rank == comm.rank
        ]
        if not local_shards:
            continue
        squares = torch.stack([_shard_row_squares(shard, empty) for shard in local_shards]).sum(0)
        ranks = sorted({placement.rank for placement in stripe})
        local_stripes.append((local_shards, ranks))
        for rank in ranks:
            outgoing[rank].append(squares)

    # Two ranks send each other the same stripes in the same order, so the sizes hold both ways.
    stripe_sizes = [[len(squares) for squares in to_rank] for to_rank in outgoing]
    splits = [sum(sizes) for sizes in stripe_sizes]
    message = torch.cat([empty, *chain.from_iterable(outgoing)])
    received = comm.all_to_all(message, splits, splits).split_with_sizes(splits)
    incoming = [
        iter(from_rank.split_with_sizes(sizes))
        for from_rank, sizes in zip(received, stripe_sizes, strict=True)
    ]

    by_shard: dict[Shard, Tensor] = {}
    for local_shards, ranks in local_stripes:
        row_sums = torch.stack([next(incoming[rank]) for rank in ranks]).sum(0)
        by_shard |= dict.fromkeys(local_shards, row_sums)
    return by_shard


def _shard_row_squares(shard: Shard, empty: Tensor) -> Tensor:
    """The squared gradient summed over the shard's columns: [rows that the step moves]."""
    by_block = [block.decayed_gradient().square().sum(1) for block in _blocks(shard)]
    return torch.cat([empty, *by_block])


def _update_moments(block: _Block, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Add `gradient` to Adam's two moments, and return them. All are [block rows, shard width]."""
    beta1, beta2 = block.shard.table.group["betas"]
    exp_avg = block.read("exp_avg").lerp_(gradient, 1 - beta1)
    exp_avg_sq = block.read("exp_avg_sq").mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    block.write("exp_avg", exp_avg)
    block.write("exp_avg_sq", exp_avg_sq)
    return exp_avg, exp_avg_sq


def _bias_corrections(table: Table) -> tuple[float, float]:
    """Adam's bias corrections: of `exp_avg`, and of the square root of `exp_avg_sq`."""
    beta1, beta2 = table.group["betas"]
    return 1 - beta1**table.steps, math.sqrt(1 - beta2**table.steps)


def _adam(tables: Sequence[Table], shards: Sequence[Shard], comm: Communicator) -> None:
    for block in _all_blocks(shards):
        table = block.shard.table
        group = table.group
        assert table.optimizer is not None
        decoupled = group["decoupled_weight_decay"]
        gradient = block.gradient if decoupled else block.decayed_gradient()
        exp_avg, exp_avg_sq = _update_moments(block, gradient)
        correction1, correction2_sqrt = _bias_corrections(table)
        # SparseAdam adds eps before it corrects the root, and Adam after.
        eps = group["eps"] if table.optimizer.lazy else group["eps"] * correction2_sqrt
        denominator = exp_avg_sq.sqrt().add_(eps)
        lr = table.learning_rate()
        weights = block.read("weight")
        if decoupled:
            weights.mul_(1 - lr * group["weight_decay"])
        weights.addcdiv_(exp_avg, denominator, value=-lr * correction2_sqrt / correction1)
        block.write("weight", weights)


def _lamb_direction(table: Table, exp_avg: Tensor, exp_avg_sq: Tensor, weights: Tensor) -> Tensor:
    """Adam's direction plus weight decay. All tensors are [block rows, shard width]."""
    correction1, correction2_sqrt = _bias_corrections(table)
    denominator = exp_avg_sq.sqrt().div_(correction2_sqrt).add_(table.group["eps"])
    direction = torch.div(exp_avg, denominator, out=denominator).div_(correction1)
    return direction.add_(weights, alpha=table.group["weight_decay"])


def _squared_norm(values: Tensor) -> Tensor:
    """[rows, width] to an fp64 scalar. Rows are summed first, so no long sum is made in fp32."""
    return values.square().sum(1).sum(dtype=torch.float64)


def _sum_over_ranks(local: dict[Table, float], comm: Communicator) -> dict[Table, float]:
    """Each table's sum of the ranks' `local` values. Collective, unless there are no tables."""
    if not local:
        return {}
    terms = [value if table.counted_here else 0.0 for table, value in local.items()]
    sums = comm.all_reduce_(torch.tensor(terms, dtype=torch.float64, device=comm.device))
    return dict(zip(local, sums.tolist(), strict=True))


def _squared_weight_norms(tables: Sequence[Table], comm: Communicator) -> dict[Table, float]:
    """The squared norm of each table's weights. Collective.

    Steps keep the norms up to date, so a table is scanned only after its weights have been set.
    One rank may have set them alone, so the ranks first agree on which tables to scan.
    """
    stale = comm.on_any_rank([table.squared_norm is None for table in tables])
    local_scans = {}
    local_changes = {}  # from keys that a dynamic table has admitted or evicted
    for table, is_stale in zip(tables, stale, strict=True):
        if is_stale:
            local_scans[table] = sum(float(shard.squared_norm()) for shard in table.local_shards)
        elif table.dynamic:
            local_changes[table] = sum(float(shard.norm_change) for shard in table.local_shards)
        for shard in table.local_shards:
            shard.norm_change = 0
    for table, change in _sum_over_ranks(local_changes, comm).items():
        table.squared_norm = max(0, (table.squared_norm or 0) + change)
    for table, scanned in _sum_over_ranks(local_scans, comm).items():
        # The saved figure continues a run bit for bit, if these are still the saved weights.
        saved = table.saved_squared_norm
        if saved and math.isclose(saved, scanned, rel_tol=1e-6):
            table.squared_norm = saved
        else:
            table.squared_norm = scanned
    return {table: table.squared_norm or 0.0 for table in tables}


def _trust_ratio(weight_norm_sq: float, direction_norm_sq: float) -> float:
    """LAMB's ratio of the weights' norm to the direction's, or 1 where either is 0."""
    if weight_norm_sq > 0 and direction_norm_sq > 0:
        return math.sqrt(weight_norm_sq / direction_norm_sq)
    return 1.0


def _lamb(tables: Sequence[Table], shards: Sequence[Shard], comm: Communicator) -> None:
    weight_norms_sq = _squared_weight_norms(tables, comm)
    direction_norms_sq = dict.fromkeys(tables, 0.0)
    for block in _all_blocks(shards):
        table = block.shard.table
        exp_avg, exp_avg_sq = _update_moments(block, block.gradient)
        direction = _lamb_direction(table, exp_avg, exp_avg_sq, block.read("weight"))
        direction_norms_sq[table] += float(_squared_norm(direction))
    trust_ratios = {
        table: _trust_ratio(weight_norms_sq[table], direction_norm_sq)
        for table, direction_norm_sq in _sum_over_ranks(direction_norms_sq, comm).items()
    }

    # The direction is worked out again, since keeping it could take as much memory as the table.
    norm_changes = dict.fromkeys(tables, 0.0)
    for block in _all_blocks(shards):
        table = block.shard.table
        weights = block.read("weight")
        direction = _lamb_direction(table, block.read("exp_avg"), block.read("exp_avg_sq"), weights)
        norm_sq_before = _squared_norm(weights)
        weights.add_(direction, alpha=-table.learning_rate() * trust_ratios[table])
        block.write("weight", weights)
        norm_changes[table] += float(_squared_norm(weights) - norm_sq_before)
    for table, change in _sum_over_ranks(norm_changes, comm).items():
        table.squared_norm = weight_norms_sq[table] + change


# A rule takes the tables that step, the same on all ranks, the local shards to update, and the
# communicator of those tables.
RULES: dict[str, Callable[[Sequence[Table], Sequence[Shard], Communicator], None]] = {
    "sgd": _sgd,
    "adagrad": _adagrad,
    "rowwise_adagrad": _rowwise_adagrad,
    "adam": _adam,
    "lamb": _lamb,
}
