"""`F.linear` with a sharded table as its weight: an output layer that is tied to an embedding.

It has the three stages of a lookup, with vectors in place of ids. Every rank's inputs go to the
owners, each owner multiplies them with its shards, and the products go back. So a rank holds a
dense gradient for its own shards only.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.errors import ShardwrightError
from shardwright.planner.plan import ShardPlan
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.lookup.autograd_edge import needs_table_gradients
from shardwright.sharding.tables.table import Table


class TiedLinear:
    """The products with one table. A replicated table needs no other rank."""

    def __init__(self, table: Table) -> None:
        self.table = table
        comm = Communicator(table.comm.device, alone=True) if table.replicated else table.comm
        self._comm = comm.named(f"F.linear with table '{table.name}'")
        self._backward_comm = comm.named(f"the backward pass of F.linear with '{table.name}'")
        self._plans_by_rank: list[list[ShardPlan]] = [[] for _ in range(comm.size)]
        for stripe in table.stripes:
            for plan in stripe:
                self._plans_by_rank[plan.rank if comm.size > 1 else 0].append(plan)
        self._local_plans = self._plans_by_rank[comm.rank]
        self._heights = [sum(plan.height for plan in plans) for plans in self._plans_by_rank]
        self._one_shard_alone = comm.size == 1 and len(self._local_plans) == 1

    def __call__(self, inputs: Tensor, bias: Tensor | None, autograd_edge: Tensor) -> Tensor:
        """`inputs @ table.T + bias`: [..., dim] and [rows] give [..., rows]. Collective."""
        table = self.table
        device = inputs.device.type
        dtype = table.exact_dtype
        output_dtype = table.dtype
        if torch.is_autocast_enabled(device):
            dtype = output_dtype = torch.get_autocast_dtype(device)
        counts = self._agree(inputs, dtype)
        with torch.autocast(device, enabled=False):
            flat = inputs.reshape(-1, table.dim).to(dtype)
            outputs: Tensor = _Product.apply(self, counts, autograd_edge, flat, bias)
        return outputs.to(output_dtype).view(*inputs.shape[:-1], table.rows)

    def _agree(self, inputs: Tensor, dtype: torch.dtype) -> list[int]:
        """Each rank's number of input vectors. If one has the wrong width, all raise."""
        table = self.table
        fits = inputs.shape[-1:] == (table.dim,)
        count = inputs.numel() // table.dim if fits else -1
        counts = self._comm.agree(f"in {dtype}", np.full((self._comm.size, 1), count))[:, 0]
        if counts.min() < 0:
            misfit = ShardwrightError(
                f"F.linear with table '{table.name}' takes vectors of {table.dim} values, "
                f"not a tensor of shape {list(inputs.shape)}"
            )
            self._comm.raise_first(None if fits else misfit)
        return list(counts.tolist())

    def input_dist(self, inputs: Tensor, counts: list[int]) -> Tensor:
        """All ranks' `inputs` [n, dim], one below the other."""
        comm = self._comm
        receive = [count * self.table.dim for count in counts]
        message = inputs.reshape(-1).repeat(comm.size)
        arrived = comm.all_to_all_announced(message, [inputs.numel()] * comm.size, receive)
        return arrived.wait().view(-1, self.table.dim)

    def compute(self, all_inputs: Tensor) -> Tensor:
        """The products with the local shards, side by side: [all inputs, their rows]."""
        products = [
            all_inputs[:, slice(*plan.columns)] @ self._weight(plan, all_inputs.dtype).t()
            for plan in self._local_plans
        ]
        return products[0] if len(products) == 1 else torch.cat([all_inputs[:, :0], *products], 1)

    def output_dist(self, products: Tensor, counts: list[int]) -> Tensor:
        """This rank's outputs [n, rows], from all owners' products."""
        if self._one_shard_alone:
            return products
        count = counts[self._comm.rank]
        as_owner, as_source = self._split_sizes(counts)
        arrived = self._comm.all_to_all_announced(products.view(-1), as_owner, as_source).wait()
        outputs = products.new_zeros(count, self.table.rows)
        for plan, block in _by_shard(arrived, self._plans_by_rank, count):
            outputs[:, slice(*plan.rows)] += block
        return outputs

    def backward(
        self, gradient: Tensor, all_inputs: Tensor, counts: list[int], call: int, *, learns: bool
    ) -> Tensor:
        """The gradient of this rank's inputs [n, dim], from that of its outputs. Collective."""
        comm = self._backward_comm
        comm.agree(f"of call {call}, {'with' if learns else 'without'} the table's gradient")
        as_owner, as_source = self._split_sizes(counts)
        if self._one_shard_alone:
            message = gradient.reshape(-1)
        else:
            message = gradient.new_empty(sum(as_source))
            for plan, block in _by_shard(message, self._plans_by_rank, len(gradient)):
                block.copy_(gradient[:, slice(*plan.rows)])
        arrived = comm.all_to_all_announced(message, as_source, as_owner).wait()

        grad_all_inputs = torch.zeros_like(all_inputs)
        if learns:
            self.table.expect_gradient(dense=True)
        for plan, block in _by_shard(arrived, [self._local_plans], len(all_inputs)):
            columns = slice(*plan.columns)
            grad_all_inputs[:, columns] += block @ self._weight(plan, block.dtype)
            if learns:
                self._add_table_gradient(plan, block, all_inputs[:, columns])

        sizes = [count * self.table.dim for count in counts]
        receive = [sizes[comm.rank]] * comm.size
        returned = comm.all_to_all_announced(grad_all_inputs.view(-1), sizes, receive).wait()
        return returned.view(comm.size, len(gradient), self.table.dim).sum(0)

    def _add_table_gradient(self, plan: ShardPlan, gradient: Tensor, inputs: Tensor) -> None:
        """From the gradient [n, height] of a shard's products, and their `inputs` [n, width]."""
        sums, touched = self.table.shards[plan].gradient.as_dense()
        touched.fill_(True)
        scale = 1 / self.table.comm.size
        if gradient.dtype == sums.dtype:
            sums.addmm_(gradient.t(), inputs, alpha=scale)
        else:
            sums.add_(torch.mm(gradient.t(), inputs), alpha=scale)

    def _weight(self, plan: ShardPlan, dtype: torch.dtype) -> Tensor:
        return self.table.shards[plan].weight.to(dtype)

    def _split_sizes(self, counts: list[int]) -> tuple[list[int], list[int]]:
        """Outputs that pass between this rank and each other: as an owner, and as a source."""
        rank = self._comm.rank
        as_owner = [count * self._heights[rank] for count in counts]
        return as_owner, [counts[rank] * height for height in self._heights]


@runs_eagerly
class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        linear: TiedLinear,
        counts: list[int],
        autograd_edge: Tensor,
        inputs: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        all_inputs = linear.input_dist(inputs, counts)
        ctx.linear = linear
        ctx.counts = counts
        ctx.call = linear.table.comm.calls
        ctx.save_for_backward(all_inputs)
        outputs = linear.output_dist(linear.compute(all_inputs), counts)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (all_inputs,) = ctx.saved_tensors
        grad_inputs = ctx.linear.backward(
            gradient, all_inputs, ctx.counts, ctx.call, learns=needs_table_gradients(ctx)
        )
        grad_bias = gradient.sum(0) if ctx.needs_input_grad[4] else None
        return None, None, None, grad_inputs, grad_bias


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
