"""`F.linear` with a sharded table as its weight: an output layer that is tied to an embedding.

Every rank's inputs go to the owners, each owner multiplies them with its shards, and the pieces go
back. So a rank holds a dense gradient for its own shards only.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.planner.plan import ShardPlan
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.lookup.autograd_edge import wanted
from shardwright.sharding.tables.table import Table


def tied_linear(table: Table, inputs: Tensor, bias: Tensor | None, autograd_edge: Tensor) -> Tensor:
    """`inputs @ table.T + bias`. Collective."""
    device = inputs.device.type
    dtype, result = table.exact_dtype, table.dtype
    if torch.is_autocast_enabled(device):
        dtype = result = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        flat = inputs.reshape(-1, table.dim).to(dtype)
        outputs: Tensor = _TiedLinear.apply(table, autograd_edge, flat, bias)
    return outputs.to(result).view(*inputs.shape[:-1], table.rows)


class _TiedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Table, autograd_edge: Tensor, inputs: Tensor, bias: Tensor | None
    ) -> Tensor:
        comm, places = _owners(table)
        gathered = comm.all_gather(inputs)
        counts = [len(part) // table.dim for part in gathered]
        everyones = torch.cat(gathered).view(-1, table.dim)
        ctx.table, ctx.counts = table, counts
        ctx.save_for_backward(everyones)
        products = [
            everyones[:, slice(*place.columns)] @ table.shards[place].weight.to(inputs.dtype).t()
            for place in places[comm.rank]
        ]
        at_owner, at_source = _sizes(comm, places, counts)
        arrived = comm.all_to_all(_side_by_side(products, everyones).view(-1), at_owner, at_source)
        if comm.size == 1 and len(products) == 1:
            outputs = products[0]
        else:
            outputs = inputs.new_zeros(len(inputs), table.rows)
            for place, part in _by_shard(arrived, places, len(inputs)):
                outputs[:, slice(*place.rows)] += part
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor, Tensor | None]:
        table, counts, (everyones,) = ctx.table, ctx.counts, ctx.saved_tensors
        comm, places = _owners(table)
        at_owner, at_source = _sizes(comm, places, counts)
        if comm.size == 1 and len(places[0]) == 1:
            message = gradient.reshape(-1)
        else:
            message = gradient.new_empty(sum(at_source))
            for place, part in _by_shard(message, places, len(gradient)):
                part.copy_(gradient[:, slice(*place.rows)])
        arrived = comm.all_to_all(message, at_source, at_owner)
        learns, to_inputs = wanted(ctx), torch.zeros_like(everyones)
        if learns:
            table.expect_gradient(dense=True)
        for place, part in _by_shard(arrived, [places[comm.rank]], len(everyones)):
            shard, columns = table.shards[place], slice(*place.columns)
            to_inputs[:, columns] += part @ shard.weight.to(part.dtype)
            if learns:
                sums, touched = shard.gradient.as_dense()
                touched.fill_(True)
                factors, scale = (part.t(), everyones[:, columns]), 1 / table.comm.size
                if part.dtype == sums.dtype:
                    sums.addmm_(*factors, alpha=scale)
                else:
                    sums.add_(torch.mm(*factors), alpha=scale)
        sizes = [count * table.dim for count in counts]
        returned = comm.all_to_all(to_inputs.view(-1), sizes, [sizes[comm.rank]] * comm.size)
        to_bias = gradient.sum(0) if ctx.needs_input_grad[3] else None
        return None, None, returned.view(comm.size, len(gradient), table.dim).sum(0), to_bias


def _owners(table: Table) -> tuple[Communicator, list[list[ShardPlan]]]:
    """The ranks that work together, and the shards of each. A replicated table needs no other."""
    if table.replicated:
        return Communicator(table.comm.device, alone=True), table.stripes
    places: list[list[ShardPlan]] = [[] for _ in range(table.comm.size)]
    for place in (place for stripe in table.stripes for place in stripe):
        places[place.rank].append(place)
    return table.comm, places


def _sizes(
    comm: Communicator, places: list[list[ShardPlan]], counts: list[int]
) -> tuple[list[int], list[int]]:
    """Outputs that pass between this rank and each other: as an owner, and as a source."""
    heights = [sum(place.height for place in own) for own in places]
    return [n * heights[comm.rank] for n in counts], [counts[comm.rank] * h for h in heights]


def _side_by_side(products: list[Tensor], inputs: Tensor) -> Tensor:
    return products[0] if len(products) == 1 else torch.cat([inputs[:, :0], *products], 1)


def _by_shard(
    message: Tensor, places: list[list[ShardPlan]], count: int
) -> list[tuple[ShardPlan, Tensor]]:
    """Views [count, shard's rows] of a message that holds a matrix for each owner."""
    heights = [[place.height for place in own] for own in places]
    matrices = message.split_with_sizes([count * sum(own) for own in heights])
    return [
        pair
        for own, sizes, matrix in zip(places, heights, matrices, strict=True)
        for pair in zip(own, matrix.view(count, sum(sizes)).split_with_sizes(sizes, 1), strict=True)
    ]
