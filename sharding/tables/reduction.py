"""Gradients of whole tables: summed over their copies, measured and scaled."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.tables.gradient import RowGradient, ShardGradient
from shardwright.sharding.tables.joint import joint_gradients
from shardwright.sharding.tables.replicas import into_one_buffer, sum_over_replicas
from shardwright.sharding.tables.table import Shard, Table
from shardwright.sharding.transfer import upload

ByShard = tuple[Sequence[Shard], Tensor]  # some shards, and a value in fp64 for each


def by_communicator(tables: Sequence[Table]) -> dict[Communicator, list[Table]]:
    """The tables in groups that were sharded together, and so can share a collective.

    A group's key is the communicator of all its ranks.
    """
    communicators = dict.fromkeys([table.all_ranks for table in tables])
    return {comm: [table for table in tables if table.all_ranks is comm] for comm in communicators}


def reduce_replicated(tables: Sequence[Table], comm: Communicator) -> None:
    """Give all copies of the tables' rows the gradient of all ranks. Collective.

    The tables were sharded together, and `comm` is theirs, with the name of the call.
    """
    unreduced = [t for t in tables if t.copies > 1 and t.has_gradient and not t.reduced]
    if not unreduced:
        return
    comm = comm.whole
    _sum_over_all_ranks([table for table in unreduced if table.replicated], comm)
    if replicas := unreduced[0].comm.replicas:
        sharded = [table for table in unreduced if not table.replicated]
        if sharded:
            sum_over_replicas(sharded, replicas.named("the replicas' exchange of gradients"))
    for table in unreduced:
        table.reduced = True


def _sum_over_all_ranks(tables: Sequence[Table], comm: Communicator) -> None:
    """For replicated tables. Small ones share one all-reduce. Large ones send the rows touched."""
    small = [shard for table in tables if table.small for shard in table.local_shards]
    for dtype in dict.fromkeys([shard.table.exact_dtype for shard in small]):
        comm.all_reduce_(into_one_buffer([s for s in small if s.table.exact_dtype == dtype]))
    for table in tables:
        if table.small:
            continue
        (shard,) = table.local_shards
        if table.dense_gradient:
            comm.all_reduce_(shard.gradient.as_dense().sums)
        else:
            _sum_touched_rows(table, shard.gradient, comm)


def _sum_touched_rows(table: Table, gradient: ShardGradient, comm: Communicator) -> None:
    """Replace `gradient` by the sum of all ranks' gradients, in the order of ranks. Collective."""
    rows_by_rank, values_by_rank = map(comm.all_gather, gradient.as_rows())
    gradient.clear()
    for rows, values in zip(rows_by_rank, values_by_rank, strict=True):
        gradient.add_rows(RowGradient(rows, values.view(-1, table.dim)))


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
