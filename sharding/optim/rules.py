"""The update rules for tables, in plain torch ops.

A rule takes all tables that use it, so that what must be known over a whole row or table costs one
collective.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.tables.table import Index, Shard, Table

_BLOCK_VALUES = 2**18  # temporaries of this size stay in cache


class _Block(NamedTuple):
    """Some rows of a shard, and their gradient, which must not be changed."""

    shard: Shard
    rows: Index
    gradient: Tensor

    def read(self, name: str) -> Tensor:
        return self.shard.read(name, self.rows)

    def write(self, name: str, values: Tensor) -> None:
        self.shard.write(name, self.rows, values)

    def decayed_gradient(self) -> Tensor:
        decay = self.shard.table.group["weight_decay"]
        return self.gradient.add(self.read("weight"), alpha=decay) if decay else self.gradient


def _blocks(shard: Shard) -> Iterator[_Block]:
    """The rows that this step moves."""
    table, (height, width) = shard.table, shard.weight.shape
    assert table.optimizer is not None
    rows, values = shard.gradient.as_rows()
    if len(rows) == height or not table.optimizer.moves_all_rows(table.group):
        for part in row_blocks(len(rows), width, _BLOCK_VALUES):
            yield _Block(shard, part if len(rows) == height else rows[part], values[part])
        return
    for part in row_blocks(height, width, _BLOCK_VALUES):
        inside = slice(*torch.searchsorted(rows, rows.new_tensor([part.start, part.stop])).tolist())
        gradient = values.new_zeros(part.stop - part.start, width)
        yield _Block(
            shard, part, gradient.index_copy_(0, rows[inside] - part.start, values[inside])
        )


def _each_block(shards: Sequence[Shard]) -> Iterator[tuple[dict[str, Any], _Block]]:
    return ((shard.table.group, block) for shard in shards for block in _blocks(shard))


def rate(table: Table) -> float:
    """The learning rate, after Adagrad's own decay."""
    return float(table.group["lr"]) / (
        1 + (table.steps - 1) * float(table.group.get("lr_decay", 0))
    )


def _sgd(tables: Sequence[Table], shards: Sequence[Shard]) -> None:
    for group, block in _each_block(shards):
        table, direction = block.shard.table, block.decayed_gradient()
        if "momentum_buffer" in block.shard.views:
            share = 1 if table.steps == 1 else 1 - group["dampening"]
            buffer = block.read("momentum_buffer").mul_(group["momentum"])
            block.write("momentum_buffer", buffer.add_(direction, alpha=share))
            nesterov = group["nesterov"]
            direction = direction.add(buffer, alpha=group["momentum"]) if nesterov else buffer
        block.write("weight", block.read("weight").add_(direction, alpha=-rate(table)))


def _adagrad_step(block: _Block, gradient: Tensor, squares: Tensor) -> None:
    table = block.shard.table
    total = block.read("sum").add_(squares)
    block.write("sum", total)
    scale = total.sqrt().add_(table.group["eps"])
    block.write("weight", block.read("weight").addcdiv_(gradient, scale, value=-rate(table)))


def _adagrad(tables: Sequence[Table], shards: Sequence[Shard]) -> None:
    for _, block in _each_block(shards):
        gradient = block.decayed_gradient()
        _adagrad_step(block, gradient, gradient.square())


def _rowwise_adagrad(tables: Sequence[Table], shards: Sequence[Shard]) -> None:
    whole_rows = _row_squares(tables)
    for shard in shards:
        done = 0
        for block in _blocks(shard):
            gradient = block.decayed_gradient()
            if shard in whole_rows:
                squares = whole_rows[shard][done : done + len(gradient)]
                done += len(gradient)
            else:
                squares = gradient.square().sum(1)
            _adagrad_step(block, gradient, (squares / shard.table.dim).unsqueeze(1))


def _row_squares(tables: Sequence[Table]) -> dict[Shard, Tensor]:
    """For shards narrower than their table, the squared gradient summed over each whole row.

    The shards of a stripe saw the same ids, so they list the same rows.
    """
    stripes = [(table, stripe) for table in tables for stripe in table.stripes if len(stripe) > 1]
    if not stripes:
        return {}
    comm = tables[0].comm
    dtype = torch.float64 if any(t.dtype == torch.float64 for t in tables) else torch.float32
    nothing = torch.empty(0, dtype=dtype, device=comm.device)
    outgoing: list[list[Tensor]] = [[] for _ in range(comm.size)]
    shared: list[tuple[list[Shard], list[int], int]] = []
    for table, stripe in stripes:
        if own := [table.shards[place] for place in stripe if place.rank == comm.rank]:
            squares = torch.stack([_own_squares(shard, nothing) for shard in own]).sum(0)
            holders = sorted({place.rank for place in stripe})
            shared.append((own, holders, len(squares)))
            for rank in holders:
                outgoing[rank].append(squares)
    sizes = [[len(part) for part in parts] for parts in outgoing]
    totals = [sum(own_sizes) for own_sizes in sizes]
    message = torch.cat([nothing, *(part for parts in outgoing for part in parts)])
    arrived = comm.all_to_all(message, totals, totals).split_with_sizes(totals)
    incoming = [iter(m.split_with_sizes(own)) for m, own in zip(arrived, sizes, strict=True)]
    result: dict[Shard, Tensor] = {}
    for own, holders, _ in shared:
        whole = torch.stack([next(incoming[rank]) for rank in holders]).sum(0)
        result |= dict.fromkeys(own, whole)
    return result


def _own_squares(shard: Shard, nothing: Tensor) -> Tensor:
    return torch.cat([nothing, *(b.decayed_gradient().square().sum(1) for b in _blocks(shard))])


def _update_moments(block: _Block, gradient: Tensor) -> tuple[Tensor, Tensor]:
    first, second = block.shard.table.group["betas"]
    mean = block.read("exp_avg").lerp_(gradient, 1 - first)
    square = block.read("exp_avg_sq").mul_(second).addcmul_(gradient, gradient, value=1 - second)
    block.write("exp_avg", mean)
    block.write("exp_avg_sq", square)
    return mean, square


def _corrections(table: Table) -> tuple[float, float]:
    """Bias corrections: of the mean, and of the root of the mean square."""
    first, second = table.group["betas"]
    return 1 - first**table.steps, math.sqrt(1 - second**table.steps)


def _adam(tables: Sequence[Table], shards: Sequence[Shard]) -> None:
    for group, block in _each_block(shards):
        table, decoupled = block.shard.table, group["decoupled_weight_decay"]
        assert table.optimizer is not None
        gradient = block.gradient if decoupled else block.decayed_gradient()
        mean, square = _update_moments(block, gradient)
        of_mean, of_root = _corrections(table)
        # SparseAdam adds eps before it corrects the root, and Adam after.
        scale = square.sqrt().add_(group["eps"] * (1 if table.optimizer.lazy else of_root))
        weights = block.read("weight")
        if decoupled:
            weights.mul_(1 - rate(table) * group["weight_decay"])
        block.write("weight", weights.addcdiv_(mean, scale, value=-rate(table) * of_root / of_mean))


def _lamb_direction(table: Table, mean: Tensor, square: Tensor, weights: Tensor) -> Tensor:
    of_mean, of_root = _corrections(table)
    scale = square.sqrt().div_(of_root).add_(table.group["eps"])
    return (
        torch.div(mean, scale, out=scale)
        .div_(of_mean)
        .add_(weights, alpha=table.group["weight_decay"])
    )


def _squared_norm(values: Tensor) -> Tensor:
    """In fp64, by way of rows, so that no long sum is made in fp32."""
    return values.square().sum(1).sum(dtype=torch.float64)


def _over_ranks(parts: dict[Table, float]) -> dict[Table, float]:
    """Each table's sum of the ranks' parts. Collective, unless there are no tables."""
    if not parts:
        return {}
    comm = next(iter(parts)).comm
    counted = [part if table.counted_here else 0.0 for table, part in parts.items()]
    sums = comm.all_reduce_(torch.tensor(counted, dtype=torch.float64, device=comm.device))
    return dict(zip(parts, sums.tolist(), strict=True))


def _weight_norms(tables: Sequence[Table]) -> dict[Table, float]:
    """Squared. Steps keep them up to date, so a table is scanned only after it has been set."""
    scans, changes = {}, {}
    for table in tables:
        if table.squared_norm is None:
            scans[table] = sum(shard.squared_norm() for shard in table.shards.values())
        elif table.dynamic:
            changes[table] = sum(shard.norm_change for shard in table.shards.values())
        for shard in table.shards.values():
            shard.norm_change = 0
    for table, change in _over_ranks(changes).items():
        table.squared_norm = max(0, (table.squared_norm or 0) + change)
    for table, scanned in _over_ranks(scans).items():
        # The saved figure continues a run bit for bit, if these are still the saved weights.
        saved = table.saved_squared_norm
        table.squared_norm = (
            saved if saved and math.isclose(saved, scanned, rel_tol=1e-6) else scanned
        )
    return {table: table.squared_norm or 0.0 for table in tables}


def _lamb(tables: Sequence[Table], shards: Sequence[Shard]) -> None:
    norms, squares, growth = (
        _weight_norms(tables),
        dict.fromkeys(tables, 0.0),
        dict.fromkeys(tables, 0.0),
    )
    for _, block in _each_block(shards):
        table = block.shard.table
        moments = _update_moments(block, block.gradient)
        squares[table] += float(
            _squared_norm(_lamb_direction(table, *moments, block.read("weight")))
        )
    trust = {
        table: math.sqrt(norms[table] / direction) if norms[table] > 0 and direction > 0 else 1.0
        for table, direction in _over_ranks(squares).items()
    }
    # The direction is worked out again, since keeping it could take as much memory as the table.
    for _, block in _each_block(shards):
        table, weights = block.shard.table, block.read("weight")
        direction = _lamb_direction(table, block.read("exp_avg"), block.read("exp_avg_sq"), weights)
        before = _squared_norm(weights)
        block.write("weight", weights.add_(direction, alpha=-rate(table) * trust[table]))
        growth[table] += float(_squared_norm(weights) - before)
    for table, grown in _over_ranks(growth).items():
        table.squared_norm = norms[table] + grown


# Each takes the tables that step, on all ranks alike, and those of their local shards to update.
RULES: dict[str, Callable[[Sequence[Table], Sequence[Shard]], None]] = {
    "sgd": _sgd,
    "adagrad": _adagrad,
    "rowwise_adagrad": _rowwise_adagrad,
    "adam": _adam,
    "lamb": _lamb,
}
