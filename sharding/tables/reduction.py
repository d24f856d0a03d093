"""Gradients of whole tables: summed over a replicated table's copies, measured and scaled."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.tables.gradient import RowGradient, ShardGradient
from shardwright.sharding.tables.table import Table


def by_communicator(tables: Sequence[Table]) -> dict[Communicator, list[Table]]:
    """The tables in groups that were sharded together, and so can share a collective."""
    communicators = dict.fromkeys([table.comm for table in tables])
    return {comm: [table for table in tables if table.comm is comm] for comm in communicators}


def reduce_replicated(tables: Sequence[Table], comm: Communicator) -> None:
    """Give all copies of each replicated table the gradient of all ranks of `comm`. Collective.

    Small tables share one all-reduce. Large ones send the rows touched.
    """
    unreduced = [
        table
        for table in tables
        if table.replicated and table.has_gradient and not table.reduced and comm.size > 1
    ]
    dense: list[Tensor] = []  # of each small table: its sums, and its mask of the rows touched
    for table in unreduced:
        if table.small:
            dense.extend(_local_gradient(table).as_dense())
    if dense:
        flat = comm.all_reduce_(torch.cat([tensor.view(-1) for tensor in dense]))
        totals = flat.split_with_sizes([tensor.numel() for tensor in dense])
        for tensor, total in zip(dense, totals, strict=True):
            tensor.copy_(total.view_as(tensor))
    for table in unreduced:
        table.reduced = True
        if table.small:
            continue
        gradient = _local_gradient(table)
        if table.dense_gradient:
            sums, _ = gradient.as_dense()
            comm.all_reduce_(sums)
        else:
            _sum_touched_rows(table, gradient, comm)


def _sum_touched_rows(table: Table, gradient: ShardGradient, comm: Communicator) -> None:
    """Replace `gradient` by the sum of all ranks' gradients, in the order of ranks. Collective."""
    rows_by_rank, values_by_rank = map(comm.all_gather, gradient.as_rows())
    gradient.clear()
    for rows, values in zip(rows_by_rank, values_by_rank, strict=True):
        gradient.add_rows(RowGradient(rows, values.view(-1, table.dim)))


def _local_gradient(table: Table) -> ShardGradient:
    (shard,) = table.shards.values()
    return shard.gradient


def gradient_norms(tables: Sequence[Table], order: float) -> Tensor:
    """Each table's gradient norm: [tables] in fp64, the same on all ranks. Collective."""
    norms: dict[Table, Tensor] = {}
    for comm, group in by_communicator(tables).items():
        group_norms = _gradient_norms(group, order, comm.named("the norm of the tables' gradients"))
        norms.update(zip(group, group_norms.unbind(), strict=True))
    return torch.stack([norms[table] for table in tables])


def _gradient_norms(tables: Sequence[Table], order: float, comm: Communicator) -> Tensor:
    reduce_replicated(tables, comm)
    local_totals = torch.zeros(len(tables), dtype=torch.float64, device=comm.device)
    for index, table in enumerate(tables):
        if not table.counted_here:
            continue
        for shard in table.shards.values():
            values = shard.gradient.as_rows().values
            if not values.numel():
                continue
            # By row first: one long fp32 sum would lose digits, and depend on the sharding.
            row_norms = torch.linalg.vector_norm(values, order, dim=1).double()
            if order == math.inf:
                largest = row_norms.max().nan_to_num(math.inf, math.inf)
                local_totals[index] = torch.maximum(local_totals[index], largest)
            else:
                local_totals[index] += row_norms.pow(order).sum()
    if order == math.inf:
        return comm.all_reduce_max_(local_totals)
    return comm.all_reduce_(local_totals).pow(1 / order)


def scale_gradient(table: Table, factor: Tensor | float) -> None:
    for shard in table.shards.values():
        shard.gradient.as_rows().values.mul_(factor)
