"""The kernel seam: what a table kernel is given, and what it must do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, cast

import torch
from torch import Tensor

from shardwright.sharding.comm.outbox import Outbox
from shardwright.sharding.tables.gradient import Holder, RowGradient, ShardGradient
from shardwright.sharding.tables.table import Shard, Table

FusedUpdate = tuple[str, float, float]  # one step of a table: its rule, learning rate and eps


@dataclass(frozen=True, eq=False)
class Bags:
    """What all ranks have asked of this rank's shards in one lookup. No bag is empty.

    Bags are listed shard after shard, and ids count from the top of their shard. Each bag's sum
    has a place in the flat message that goes back, and its gradient arrives in the same place.
    """

    starts: Tensor  # [shards + 1]: the first bag of each shard
    offsets: Tensor  # [bags + 1]: the first id of each bag
    positions: Tensor  # [bags]: the first value of each bag's sum in the message
    message_size: int
    ids: Tensor  # [ids]
    weights: Tensor | None  # [ids]
    occurrences: Tensor | None  # [ids]: how many of a batch's ids each stands for, if needed

    @cached_property
    def edges(self) -> list[list[int]]:
        """The first bag and the first id of each shard, and the ends. This reads the device."""
        edges: list[list[int]] = torch.stack([self.starts, self.offsets[self.starts]]).tolist()
        return edges

    def spans(self, shards: range) -> tuple[slice, slice]:
        """Where the bags of these shards are among all bags, and their ids among all ids."""
        if len(shards) == len(self.starts) - 1:
            return slice(0, len(self.positions)), slice(0, len(self.ids))
        bags, ids = self.edges
        bag_span = slice(bags[shards.start], bags[shards.stop])
        return bag_span, slice(ids[shards.start], ids[shards.stop])


class TableKernel(Protocol):
    """Serves one module's shards on this rank. It trusts its ids, and sums in a fixed order."""

    shards: Sequence[Shard]
    widths: set[int]  # of the shards
    holds_gradients: bool  # it is a `JointKernel` too, and the methods after `pool_into` go unused

    def pool(self, bags: Bags) -> Tensor:
        """The flat message that holds the weighted sum of each bag."""

    def pool_into(self, bags: Bags, outbox: Outbox) -> None:
        """Write that message."""

    def sum_by_row(self, bags: Bags, gradient: Tensor, shard: int) -> RowGradient:
        """The gradient of shard number `shard`, given that of the message."""

    def fused_update(self, table: Table) -> FusedUpdate | None:
        """What `update` needs for this step of the table, or None if it cannot take that step."""

    def update(self, bags: Bags, gradient: Tensor, updates: Mapping[Shard, FusedUpdate]) -> None:
        """Sum by row the gradient of each shard in `updates`, and apply it."""


@dataclass(frozen=True, eq=False)
class BagsGradient:
    """The gradient of the sums of `bags`, perhaps still on its way here. Shards defer to it."""

    kernel: TableKernel
    bags: Bags
    receive: Callable[[], Tensor]
    shard_numbers: Mapping[ShardGradient, int]
    padding: int | None  # a row of the table that gets no gradient
    fusable: bool

    @cached_property
    def holder(self) -> Holder | None:
        return cast(Holder, self.kernel) if self.kernel.holds_gradients else None

    @cached_property
    def values(self) -> Tensor:
        """The flat message. Waits for it to arrive."""
        return self.receive()

    def sum_by_row(self, target: ShardGradient) -> RowGradient:
        number = self.shard_numbers[target]
        rows, values = self.kernel.sum_by_row(self.bags, self.values, number)
        if self.padding is None:
            return RowGradient(rows, values)
        shard = self.kernel.shards[number]
        kept = (rows != self.padding - shard.place.rows[0]).nonzero().view(-1)
        return RowGradient(rows[kept], values[kept])
