"""What a kernel is given: the bags that a rank looks up, and later their gradient."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.sharding.comm.communicator import Awaitable
from shardwright.sharding.tables.gradient import RowGradient, coalesce
from shardwright.sharding.tables.table import Shard

FUSED_RULES = ("sgd", "adagrad", "rowwise_adagrad")

_MOST_FUSED_ROWS = 2**31 - 1  # FBGEMM's update sorts ids as 32-bit integers


class Lanes:
    """The lookups that a rank serves for a module: one lane for each feature and local shard.

    Lanes of one shard stand together. Their results lie side by side, lane i from `edges[i]`.
    """

    def __init__(self, shards: list[Shard], kernel: ModuleType | None) -> None:
        self.shards = shards
        fits = shards and all(len(shard.weight) <= _MOST_FUSED_ROWS for shard in shards)
        self.kernel = kernel if fits else None  # see choice.py
        self.edges = [0, *accumulate(shard.place.width for shard in shards)]
        self.of_shard: dict[Shard, range] = {}
        for shard, run in groupby(range(len(shards)), key=shards.__getitem__):
            lanes = list(run)
            self.of_shard[shard] = range(lanes[0], lanes[-1] + 1)


@dataclass(frozen=True, eq=False)
class Bags:
    """`count` bags in each lane. Ids count from the top of the lane's shard."""

    lanes: Lanes
    count: int
    lengths: Tensor  # [lanes, count]
    ids: Tensor  # [ids], lane after lane
    weights: Tensor | None  # [ids]
    starts: list[int]  # where each lane's ids start, and where the last lane's end
    rows: list[Tensor] | None = None  # [lane's ids, width] for each lane, if kept for backward

    @cached_property
    def offsets(self) -> Tensor:
        """[lanes * count + 1]: where each bag starts in `ids`, and the end of the last."""
        offsets = self.ids.new_zeros(self.lengths.numel() + 1)
        torch.cumsum(self.lengths.view(-1), 0, out=offsets[1:])
        return offsets

    def span(self, lanes: range) -> slice:
        """Where the ids of these lanes lie in `ids`."""
        return slice(self.starts[lanes.start], self.starts[lanes.stop])

    def bag_of_ids(self, lanes: range) -> Tensor:
        """[ids of these lanes]: the index of each id's bag among the bags of these lanes."""
        span = self.span(lanes)
        lengths = self.lengths[lanes.start : lanes.stop].view(-1)
        return torch.repeat_interleave(lengths, output_size=span.stop - span.start)


@dataclass(frozen=True, eq=False)
class BagsGradient:
    """The gradient of the pooled results of `bags`, perhaps still on its way here."""

    bags: Bags
    awaitable: Awaitable
    dtype: torch.dtype

    @cached_property
    def values(self) -> Tensor:
        """[count, all lanes' columns]. Waits for the gradient to arrive."""
        return self.awaitable.wait().view(self.bags.count, self.bags.lanes.edges[-1]).to(self.dtype)

    def vectors(self, lanes: range) -> Tensor:
        """The gradients of the bags of equally wide lanes, lane after lane: [bags, width]."""
        edges = self.bags.lanes.edges
        width = edges[lanes.start + 1] - edges[lanes.start]
        columns = self.values[:, edges[lanes.start] : edges[lanes.stop]]
        return torch.unflatten(columns, 1, (len(lanes), width)).transpose(0, 1).reshape(-1, width)


class ShardBags(NamedTuple):
    """One shard's part of a `BagsGradient`."""

    gradient: BagsGradient
    lanes: range

    def coalesce(self) -> RowGradient:
        bags = self.gradient.bags
        span = bags.span(self.lanes)
        return coalesce(
            bags.ids[span],
            self.gradient.vectors(self.lanes),
            sources=bags.bag_of_ids(self.lanes),
            weights=None if bags.weights is None else bags.weights[span],
        )
