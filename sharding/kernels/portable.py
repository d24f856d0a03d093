"""Lookups in plain torch ops: any device, any dtype, and the base of the other kernels."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.sharding.comm.outbox import Outbox
from shardwright.sharding.kernels.bags import Bags, FusedUpdate
from shardwright.sharding.kernels.flat import put_vectors_, take_vectors
from shardwright.sharding.tables.gradient import RowGradient, coalesce
from shardwright.sharding.tables.table import Shard, Table


class Stack(NamedTuple):
    """Shards that lie one below the other in memory, so that one op serves them all."""

    shards: range  # their numbers
    top: Shard  # the first of them in memory
    weights: Tensor  # [rows, width]: all of them, and any other module's shards between them
    first_rows: Tensor  # [shards]: where each starts in `weights`


class StackedBags(NamedTuple):
    """Some shards' bags, as those of their stack."""

    rows: Tensor  # [ids]
    offsets: Tensor  # [bags + 1]
    weights: Tensor | None  # [ids]
    positions: Tensor  # [bags]


class PortableKernel:
    """Its number of ops grows with the distinct widths of `shards`, not with their number.

    `shards` are in the order of `Table.memory_order`. Sums are taken in `dtype`.
    """

    def __init__(self, shards: Sequence[Shard], dtype: torch.dtype) -> None:
        self.shards = shards
        self.widths = {shard.place.width for shard in shards}
        self.holds_gradients = False
        self._dtype = dtype
        self._stacks = stacks_of(shards)

    def pool(self, bags: Bags) -> Tensor:
        message = bags.ids.new_empty(bags.message_size, dtype=self._dtype)
        for stack in self._stacks:
            stacked = stacked_bags(bags, stack, stack.shards)
            if len(stacked.rows):
                put_vectors_(message, stacked.positions, self._pool_stack(stack, stacked))
        return message

    def pool_into(self, bags: Bags, outbox: Outbox) -> None:
        outbox.put(self.pool(bags))

    def _pool_stack(self, stack: Stack, bags: StackedBags) -> Tensor:
        """The weighted sum of each bag: [bags, width]."""
        rows = bags.rows
        table = stack.weights
        if table.dtype != self._dtype:  # widen the rows first, or partial sums would be rounded
            distinct, rows = torch.unique(rows, return_inverse=True)
            table = table.index_select(0, distinct).to(self._dtype)
        return F.embedding_bag(
            rows, table, bags.offsets[:-1], mode="sum", per_sample_weights=bags.weights
        )

    def sum_by_row(self, bags: Bags, gradient: Tensor, shard: int) -> RowGradient:
        bag_span, id_span = bags.spans(range(shard, shard + 1))
        lengths = bags.offsets[bag_span.start : bag_span.stop + 1].diff()
        return coalesce(
            bags.ids[id_span],
            take_vectors(gradient, bags.positions[bag_span], self.shards[shard].place.width),
            sources=torch.repeat_interleave(lengths, output_size=id_span.stop - id_span.start),
            weights=None if bags.weights is None else bags.weights[id_span],
        )

    def fused_update(self, table: Table) -> FusedUpdate | None:
        return None

    def update(self, bags: Bags, gradient: Tensor, updates: Mapping[Shard, FusedUpdate]) -> None:
        raise NotImplementedError("the rules of optim/rules.py take `sum_by_row` instead")


def stacks_of(shards: Sequence[Shard]) -> list[Stack]:
    """`shards`, which are in the order of `Table.memory_order`, in as few stacks as can be."""

    def stack_key(number: int) -> object:
        shard = shards[number]
        return shard.table.memory_order(shard.place.width), id(shard.views["weight"].buffer)

    stacks = []
    for _, run in groupby(range(len(shards)), stack_key):
        numbers = list(run)
        members = [shards[number] for number in numbers]
        top = min(members, key=lambda shard: shard.views["weight"].offset)
        start = top.views["weight"].offset
        stop = max(shard.views["weight"].offset + shard.weight.numel() for shard in members)
        width = top.place.width
        first_rows = [(shard.views["weight"].offset - start) // width for shard in members]
        stacks.append(
            Stack(
                shards=range(numbers[0], numbers[-1] + 1),
                top=top,
                weights=top.views["weight"].buffer[start:stop].view(-1, width),
                first_rows=torch.tensor(first_rows, device=top.weight.device),
            )
        )
    return stacks


def stacked_bags(bags: Bags, stack: Stack, shards: range) -> StackedBags:
    """The bags of `shards`, which are all or some of those in `stack`."""
    bag_span, id_span = bags.spans(shards)
    id_counts = bags.offsets[bags.starts[shards.start : shards.stop + 1]].diff()
    first = shards.start - stack.shards.start
    first_rows = stack.first_rows[first : first + len(shards)]
    rows = first_rows.repeat_interleave(id_counts, output_size=id_span.stop - id_span.start)
    return StackedBags(
        rows=rows.add_(bags.ids[id_span]),
        offsets=bags.offsets[bag_span.start : bag_span.stop + 1] - id_span.start,
        weights=None if bags.weights is None else bags.weights[id_span],
        positions=bags.positions[bag_span],
    )
