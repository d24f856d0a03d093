"""Gradients of whole tables: summed over a replicated table's copies, measured and scaled."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.tables.gradient import (
    DenseGradient,
    RowGradient,
    ShardGradient,
    sum_into_dense,
)
from shardwright.sharding.tables.joint import joint_gradients
from shardwright.sharding.tables.table import Shard, Table
from shardwright.sharding.transfer import upload

_ALIGNED_VALUES = 4  # kernels load so many at once, from a buffer that starts at a multiple

ByShard = tuple[Sequence[Shard], Tensor]  # some shards, and a value in fp64 for each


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
    small = [table for table in unreduced if table.small]
    for dtype in dict.fromkeys([table.exact_dtype for table in small]):
        _sum_small_tables([table for table in small if table.exact_dtype == dtype], comm)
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


def _sum_small_tables(tables: Sequence[Table], comm: Communicator) -> None:
    """Move their gradients into one buffer, and sum that over ranks. Collective."""
    sizes = [table.rows * (table.dim + 1) for table in tables]
    aligned_sizes = [math.ceil(size / _ALIGNED_VALUES) * _ALIGNED_VALUES for size in sizes]
    *starts, total = accumulate(aligned_sizes, initial=0)
    flat = torch.zeros(total, dtype=tables[0].exact_dtype, device=comm.device)
    gradients = list(map(_local_gradient, tables))
    for table, gradient, start in zip(tables, gradients, starts, strict=True):
        middle = start + table.rows * table.dim
        sums = flat[start:middle].view(table.rows, table.dim)
        gradient.use_dense(DenseGradient(sums, flat[middle : middle + table.rows]))
    sum_into_dense(gradients)
    for gradient in gradients:
        gradient.as_dense()  # adds the passes that no kernel holds
    comm.all_reduce_(flat)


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
    shards = [shard for table in tables if table.counted_here for shard in table.local_shards]
    joints, others = joint_gradients(shards, for_step=False)
    terms: list[ByShard] = [(joint.shards, joint.norm_terms(order)) for joint in joints]
    terms += [([shard], _norm_term(shard.gradient, order)) for shard in others]
    if order == math.inf:
        return comm.all_reduce_max_(by_table(tables, terms, comm).amax(1))
    return comm.all_reduce_(by_table(tables, terms, comm).sum(1)).pow(1 / order)


def _norm_term(gradient: ShardGradient, order: float) -> Tensor:
    """[1]: as `JointGradient.norm_terms`."""
    values = gradient.as_rows().values
    if not values.numel():
        return values.new_zeros(1, dtype=torch.float64)
    # By row first: one long fp32 sum would lose digits, and depend on the sharding.
    row_norms: Tensor = torch.linalg.vector_norm(values, order, dim=1).double()
    if order == math.inf:
        return row_norms.amax(0, keepdim=True).nan_to_num(math.inf, math.inf)
    return row_norms.pow(order).sum(0, keepdim=True)


def by_table(tables: Sequence[Table], values: Sequence[ByShard], comm: Communicator) -> Tensor:
    """[tables, any]: the values of each table's shards that count on this rank, and then zeros."""
    places: dict[Table, list[int]] = {table: [] for table in tables}
    for place, shard in enumerate((shard for shards, _ in values for shard in shards), 1):
        if shard.table.counted_here:
            places[shard.table].append(place)
    index = np.zeros((len(tables), max(1, *map(len, places.values()))), np.int64)
    for row, table in zip(index, tables, strict=True):
        row[: len(places[table])] = places[table]
    zero = torch.zeros(1, dtype=torch.float64, device=comm.device)
    return torch.cat([zero, *(tensor for _, tensor in values)])[upload(index, comm.device)]


def scale_gradients(tables: Iterable[Table], factor: Tensor | float) -> None:
    """Multiply by a number, or by a tensor that has one. Held gradients only take note of it."""
    held: dict[tuple[torch.device, int], list[ShardGradient]] = {}  # by their factor so far
    for table in tables:
        for shard in table.local_shards:
            gradient = shard.gradient
            if gradient.is_held:
                held.setdefault((table.comm.device, id(gradient.factor)), []).append(gradient)
            else:
                gradient.as_rows().values.mul_(factor)
    for (device, _), gradients in held.items():
        earlier = gradients[0].factor
        if earlier is None:
            earlier = torch.ones((), dtype=torch.float32, device=device)
        product = (earlier * factor).float()
        for gradient in gradients:
            gradient.factor = product
