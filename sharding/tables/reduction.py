"""Gradients of whole tables: summed over a replicated table's copies, measured and scaled."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.sharding.tables.gradient import RowGradient, ShardGradient
from shardwright.sharding.tables.table import Table


def reduce_replicated(tables: Sequence[Table]) -> None:
    """Give all copies of each replicated table the gradient of all ranks. Collective.

    Small tables share one all-reduce. Large ones send the rows touched.
    """
    waiting = [
        t for t in tables if t.replicated and t.has_gradient and not t.reduced and t.comm.size > 1
    ]
    dense = [part for t in waiting if t.small for part in _own_gradient(t).as_dense()]
    if dense:
        flat = waiting[0].comm.all_reduce_(torch.cat([part.view(-1) for part in dense]))
        summed = flat.split_with_sizes([part.numel() for part in dense])
        for part, total in zip(dense, summed, strict=True):
            part.copy_(total.view_as(part))
    for table in waiting:
        table.reduced = True
        if table.dense_gradient and not table.small:
            table.comm.all_reduce_(_own_gradient(table).as_dense()[0])
        elif not table.small:
            gradient = _own_gradient(table)
            rows, values = map(table.comm.all_gather, gradient.as_rows())
            gradient.clear()
            for their_rows, their_values in zip(rows, values, strict=True):
                gradient.add_rows(RowGradient(their_rows, their_values.view(-1, table.dim)))


def _own_gradient(table: Table) -> ShardGradient:
    (shard,) = table.shards.values()
    return shard.gradient


def gradient_norms(tables: Sequence[Table], order: float) -> Tensor:
    """The norm of each table's whole gradient, in fp64, the same on all ranks. Collective."""
    reduce_replicated(tables)
    comm = tables[0].comm
    parts = torch.zeros(len(tables), dtype=torch.float64, device=comm.device)
    for index, table in enumerate(tables):
        for shard in table.shards.values() if table.counted_here else ():
            values = shard.gradient.as_rows().values
            if not values.numel():
                continue
            # By row first: one long fp32 sum would lose digits, and depend on the sharding.
            by_row = torch.linalg.vector_norm(values, order, dim=1).double()
            if order == math.inf:
                largest = by_row.max().nan_to_num(math.inf, math.inf)
                parts[index] = torch.maximum(parts[index], largest)
            else:
                parts[index] += by_row.pow(order).sum()
    return (
        comm.all_reduce_max_(parts) if order == math.inf else comm.all_reduce_(parts).pow(1 / order)
    )


def scale_gradient(table: Table, factor: Tensor | float) -> None:
    for shard in table.shards.values():
        shard.gradient.as_rows().values.mul_(factor)
