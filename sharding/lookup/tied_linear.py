"""`F.linear` with a sharded table as its weight: an output layer that is tied to an embedding.

Every rank's inputs go to the owners, each owner multiplies them with its shards, and the products
go back. So a rank holds a dense gradient for its own shards only.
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
    """`inputs @ table.T + bias`: [..., dim] and [rows] give [..., rows]. Collective."""
    device = inputs.device.type
    dtype = table.exact_dtype
    output_dtype = table.dtype
    if torch.is_autocast_enabled(device):
        dtype = output_dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        flat = inputs.reshape(-1, table.dim).to(dtype)
        outputs: Tensor = _TiedLinear.apply(table, autograd_edge, flat, bias)
    return outputs.to(output_dtype).view(*inputs.shape[:-1], table.rows)


class _TiedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Table, autograd_edge: Tensor, inputs: Tensor, bias: Tensor | None
    ) -> Tensor:
        comm, plans_by_rank = _owners(table)
        gathered = comm.all_gather(inputs)
        counts = [len(flat) // table.dim for flat in gathered]
        all_inputs = torch.cat(gathered).view(-1, table.dim)
        ctx.table = table
        ctx.counts = counts
        ctx.save_for_backward(all_inputs)
        products = [
            all_inputs[:, slice(*plan.columns)] @ table.shards[plan].weight.to(inputs.dtype).t()
            for plan in plans_by_rank[comm.rank]
        ]
        owner_sizes, source_sizes = _split_sizes(comm, plans_by_rank, counts)
        message = _side_by_side(products, all_inputs).view(-1)
        arrived = comm.all_to_all(message, owner_sizes, source_sizes)
        if comm.size == 1 and len(products) == 1:
            outputs = products[0]
        else:
            outputs = inputs.new_zeros(len(inputs), table.rows)
            for plan, block in _by_shard(arrived, plans_by_rank, len(inputs)):
                outputs[:, slice(*plan.rows)] += block
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor, Tensor | None]:
        table = ctx.table
        counts = ctx.counts
        (all_inputs,) = ctx.saved_tensors
        comm, plans_by_rank = _owners(table)
        owner_sizes, source_sizes = _split_sizes(comm, plans_by_rank, counts)
        if comm.size == 1 and len(plans_by_rank[0]) == 1:
            message = gradient.reshape(-1)
        else:
            message = gradient.new_empty(sum(source_sizes))
            for plan, block in _by_shard(message, plans_by_rank, len(gradient)):
                block.copy_(gradient[:, slice(*plan.rows)])
        arrived = comm.all_to_all(message, source_sizes, owner_sizes)
        learns = wanted(ctx)
        grad_all_inputs = torch.zeros_like(all_inputs)
        if learns:
            table.expect_gradient(dense=True)
        for plan, block in _by_shard(arrived, [plans_by_rank[comm.rank]], len(all_inputs)):
            shard = table.shards[plan]
            columns = slice(*plan.columns)
            grad_all_inputs[:, columns] += block @ shard.weight.to(block.dtype)
            if learns:
                sums, touched = shard.gradient.as_dense()
                touched.fill_(True)
                shard_inputs = all_inputs[:, columns]
                scale = 1 / table.comm.size
                if block.dtype == sums.dtype:
                    sums.addmm_(block.t(), shard_inputs, alpha=scale)
                else:
                    sums.add_(torch.mm(block.t(), shard_inputs), alpha=scale)
        sizes = [count * table.dim for count in counts]
        returned = comm.all_to_all(grad_all_inputs.view(-1), sizes, [sizes[comm.rank]] * comm.size)
        grad_bias = gradient.sum(0) if ctx.needs_input_grad[3] else None
        grad_inputs = returned.view(comm.size, len(gradient), table.dim).sum(0)
        return None, None, grad_inputs, grad_bias


def _owners(table: Table) -> tuple[Communicator, list[list[ShardPlan]]]:
    """The ranks that work together, and the shards of each. A replicated table needs no other."""
    if table.replicated:
        return Communicator(table.comm.device, alone=True), table.stripes
    plans_by_rank: list[list[ShardPlan]] = [[] for _ in range(table.comm.size)]
    for stripe in table.stripes:
        for plan in stripe:
            plans_by_rank[plan.rank].append(plan)
    return table.comm, plans_by_rank


def _split_sizes(
    comm: Communicator, plans_by_rank: list[list[ShardPlan]], counts: list[int]
) -> tuple[list[int], list[int]]:
    """Outputs that pass between this rank and each other: as an owner, and as a source."""
    heights = [sum(plan.height for plan in plans) for plans in plans_by_rank]
    owner_sizes = [count * heights[comm.rank] for count in counts]
    source_sizes = [counts[comm.rank] * height for height in heights]
    return owner_sizes, source_sizes


def _side_by_side(products: list[Tensor], inputs: Tensor) -> Tensor:
    """The products [n, shard's rows] as one matrix, which is [n, 0] on a rank without shards."""
    if len(products) == 1:
        return products[0]
    return torch.cat([inputs[:, :0], *products], 1)


def _by_shard(
    message: Tensor, plans_by_rank: list[list[ShardPlan]], count: int
) -> list[tuple[ShardPlan, Tensor]]:
    """Views [count, shard's rows] of a message that holds a matrix for each owner."""
    heights = [[plan.height for plan in plans] for plans in plans_by_rank]
    matrices = message.split_with_sizes([count * sum(sizes) for sizes in heights])
    views: list[tuple[ShardPlan, Tensor]] = []
    for plans, sizes, matrix in zip(plans_by_rank, heights, matrices, strict=True):
        blocks = matrix.view(count, sum(sizes)).split_with_sizes(sizes, 1)
        views.extend(zip(plans, blocks, strict=True))
    return views
