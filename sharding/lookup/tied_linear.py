"""`F.linear` with a sharded table as its weight: an output layer that is tied to an embedding.

It has the three stages of a lookup, with vectors in place of ids. Every rank's inputs go to the
owners, each owner multiplies them with its shards, and the products go back. So a rank holds a
dense gradient for its own shards only.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.errors import ShardwrightError
from shardwright.planner.plan import ShardPlan
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.lookup.autograd_edge import needs_table_gradients
from shardwright.sharding.tables.layout import Layout, shards_by_tile
from shardwright.sharding.tables.table import Shard, Table


def dense_sums(table: Table) -> tuple[dict[ShardPlan, Tensor], float]:
    """Begin a gradient that touches every row.

    Returns the buffer to add it to for each local tile, and the factor that averages it over ranks.
    """
    table.expect_gradient(dense=True)
    sums = {}
    for tile, shard in shards_by_tile(table).items():
        sums[tile], touched = shard.gradient.as_dense()
        touched.fill_(1)
    return sums, 1 / table.all_ranks.size


class TiedLinear:
    """The products with `table`, or with a matrix made from it, that lies as `layout` says."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self.table = table
        self.height, self.width = layout.shape
        comm = layout.comm
        self._comm = comm.named(f"F.linear with table '{table.name}'")
        self._backward_comm = comm.named(f"the backward pass of F.linear with '{table.name}'")
        self._tiles_by_rank = layout.tiles_by_rank
        self._local_tiles = layout.local_tiles
        self._heights = [sum(tile.height for tile in tiles) for tiles in self._tiles_by_rank]
        self._one_shard_alone = comm.size == 1 and len(self._local_tiles) == 1

    def __call__(
        self,
        inputs: Tensor,
        bias: Tensor | None,
        autograd_edge: Tensor,
        parts: Sequence[Tensor] | None = None,
    ) -> Tensor:
        """`inputs @ matrix.T + bias`: [..., width] and [height] give [..., height]. Collective.

        The matrix is the table itself, unless this rank's `parts` of another are given. Then
        `autograd_edge` is its stub.
        """
        table = self.table
        device = inputs.device.type
        output_dtype = table.dtype if parts is None else autograd_edge.dtype
        dtype = torch.promote_types(output_dtype, torch.float32)
        if torch.is_autocast_enabled(device):
            dtype = output_dtype = torch.get_autocast_dtype(device)
        counts = self._agree(inputs, dtype)
        with torch.autocast(device, enabled=False):
            flat = inputs.reshape(counts[self._comm.rank], self.width).to(dtype)
            outputs: Tensor = _Product.apply(
                self, counts, parts is None, autograd_edge, flat, bias, *(parts or ())
            )
        return outputs.to(output_dtype).view(*inputs.shape[:-1], self.height)

    def _agree(self, inputs: Tensor, dtype: torch.dtype) -> list[int]:
        """Each rank's number of input vectors. If one has the wrong width, all raise."""
        table = self.table
        fits = inputs.shape[-1:] == (self.width,)
        count = inputs.shape[:-1].numel() if fits else -1
        all_ranks = self._comm.whole
        counts = all_ranks.agree(f"in {dtype}", np.full((all_ranks.size, 1), count))[:, 0]
        if counts.min() < 0:
            misfit = ShardwrightError(
                f"F.linear with table '{table.name}' takes vectors of {self.width} values, "
                f"not a tensor of shape {list(inputs.shape)}"
            )
            self._comm.raise_first(None if fits else misfit)
        return list(counts[self._comm.members].tolist())

    def input_dist(self, inputs: Tensor, counts: list[int]) -> Tensor:
        """All ranks' `inputs` [n, dim], one below the other."""
        comm = self._comm
        receive = [count * self.width for count in counts]
        message = inputs.reshape(-1).repeat(comm.size)
        arrived = comm.all_to_all_announced(message, [inputs.numel()] * comm.size, receive)
        return arrived.wait().view(sum(counts), self.width)

    def compute(self, all_inputs: Tensor, parts: Sequence[Tensor]) -> Tensor:
        """The products with the local shards, side by side: [all inputs, their rows]."""
        products = [
            all_inputs[:, slice(*tile.columns)] @ part.to(all_inputs.dtype).t()
            for tile, part in zip(self._local_tiles, parts, strict=True)
        ]
        return products[0] if len(products) == 1 else torch.cat([all_inputs[:, :0], *products], 1)

    def output_dist(self, products: Tensor, counts: list[int]) -> Tensor:
        """This rank's outputs [n, rows], from all owners' products."""
        if self._one_shard_alone:
            return products
        count = counts[self._comm.rank]
        as_owner, as_source = self._split_sizes(counts)
        arrived = self._comm.all_to_all_announced(products.view(-1), as_owner, as_source).wait()
        outputs = products.new_zeros(count, self.height)
        for tile, block in _by_tile(arrived, self._tiles_by_rank, count):
            outputs[:, slice(*tile.rows)] += block
        return outputs

    def backward(
        self,
        gradient: Tensor,
        all_inputs: Tensor,
        parts: Sequence[Tensor],
        counts: list[int],
        call: int,
        *,
        learns: bool,
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The gradient of this rank's inputs [n, width], from that of its outputs. Collective.

        Also, for each part, the gradient [all inputs, height] of its products, and their inputs.
        """
        comm = self._backward_comm
        comm.agree(f"of call {call}, {'with' if learns else 'without'} the table's gradient")
        as_owner, as_source = self._split_sizes(counts)
        if self._one_shard_alone:
            message = gradient.reshape(-1)
        else:
            message = gradient.new_empty(sum(as_source))
            for tile, block in _by_tile(message, self._tiles_by_rank, len(gradient)):
                block.copy_(gradient[:, slice(*tile.rows)])
        arrived = comm.all_to_all_announced(message, as_source, as_owner).wait()

        grad_all_inputs = torch.zeros_like(all_inputs)
        factors = []
        blocks = _by_tile(arrived, [self._local_tiles], len(all_inputs))
        for (tile, block), part in zip(blocks, parts, strict=True):
            columns = slice(*tile.columns)
            grad_all_inputs[:, columns] += block @ part.to(block.dtype)
            factors.append((block, all_inputs[:, columns]))

        sizes = [count * self.width for count in counts]
        receive = [sizes[comm.rank]] * comm.size
        returned = comm.all_to_all_announced(grad_all_inputs.view(-1), sizes, receive).wait()
        return returned.view(comm.size, len(gradient), self.width).sum(0), factors

    def add_table_gradient(self, factors: Sequence[tuple[Tensor, Tensor]]) -> None:
        """From what `backward` gave, with no temporary of a shard's size."""
        sums_by_tile, scale = dense_sums(self.table)
        for tile, (gradient, inputs) in zip(self._local_tiles, factors, strict=True):
            sums = sums_by_tile[tile]
            if gradient.dtype == sums.dtype:
                sums.addmm_(gradient.t(), inputs, alpha=scale)
            else:
                sums.add_(torch.mm(gradient.t(), inputs), alpha=scale)

    @cached_property
    def shards(self) -> list[Shard]:
        """The table's shards, in the order of the local tiles."""
        by_tile = shards_by_tile(self.table)
        return [by_tile[tile] for tile in self._local_tiles]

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
        of_table: bool,
        autograd_edge: Tensor,
        inputs: Tensor,
        bias: Tensor | None,
        *parts: Tensor,
    ) -> Tensor:
        all_inputs = linear.input_dist(inputs, counts)
        ctx.linear = linear
        ctx.counts = counts
        ctx.call = linear.table.comm.calls
        ctx.of_table = of_table
        ctx.bias_learns = bias is not None and bias.requires_grad
        ctx.save_for_backward(all_inputs, autograd_edge, *parts)
        matrices = [shard.weight for shard in linear.shards] if of_table else parts
        outputs = linear.output_dist(linear.compute(all_inputs, matrices), counts)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        all_inputs, edge, *parts = ctx.saved_tensors
        learns = needs_table_gradients(ctx)
        matrices = [shard.weight for shard in ctx.linear.shards] if ctx.of_table else parts
        grad_inputs, factors = ctx.linear.backward(
            gradient, all_inputs, matrices, ctx.counts, ctx.call, learns=learns
        )
        grad_edge = None
        grad_parts: list[Tensor | None] = [None] * len(parts)
        if learns and ctx.of_table:
            ctx.linear.add_table_gradient(factors)
        elif learns:
            grad_edge = torch.zeros_like(edge)
            grad_parts = [block.t() @ inputs for block, inputs in factors]
        grad_bias = gradient.sum(0) if ctx.bias_learns else None
        return None, None, None, grad_edge, grad_inputs, grad_bias, *grad_parts


def _by_tile(
    message: Tensor, tiles_by_rank: list[list[ShardPlan]], count: int
) -> list[tuple[ShardPlan, Tensor]]:
    """Views [count, tile's rows] of a message that holds a matrix for each owner."""
    heights = [[tile.height for tile in tiles] for tiles in tiles_by_rank]
    matrices = message.split_with_sizes([count * sum(sizes) for sizes in heights])
    views: list[tuple[ShardPlan, Tensor]] = []
    for tiles, sizes, matrix in zip(tiles_by_rank, heights, matrices, strict=True):
        blocks = matrix.view(count, sum(sizes)).split_with_sizes(sizes, 1)
        views.extend(zip(tiles, blocks, strict=True))
    return views
