"""Takes each id to the ranks that hold its row."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.planner.plan import ShardPlan
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.kernels.bags import Bags, Lanes
from shardwright.sharding.storage.key_index import places_of
from shardwright.sharding.tables.table import Table


class Feature(NamedTuple):
    """One feature's part of a rank's batch."""

    ids: Tensor
    lengths: Tensor  # of each bag
    weights: Tensor | None


class FeatureShard(NamedTuple):
    """One feature's lookups in one shard."""

    feature: int
    stripe: int
    place: ShardPlan


class Selection(NamedTuple):
    """The ids of a feature that fall in one stripe, counted from its top unless they are keys."""

    ids: Tensor
    lengths: Tensor
    positions: Tensor | None  # among the feature's ids; None if these are all of them


@dataclass(frozen=True)
class Delivery:
    """The ids of one call, at their owners, with what is needed to answer."""

    sent: list[list[Selection]]  # by owner and lane
    bags: Bags  # what this rank looks up
    bag_counts: list[int]  # by source
    id_counts: list[list[int]]  # by source and lane


class Route:
    """The lanes of some features, worked out once for a plan.

    Replicated tables have a route of their own, over this rank alone.
    """

    def __init__(
        self, tables: dict[int, Table], comm: Communicator, kernel: ModuleType | None
    ) -> None:
        self.comm, self.tables = comm, tables
        readers: dict[Table, list[int]] = {}
        for feature, table in tables.items():
            readers.setdefault(table, []).append(feature)
        self.lanes: list[list[FeatureShard]] = [[] for _ in range(comm.size)]  # by owner
        for table, features in readers.items():
            for stripe, places in enumerate(table.stripes):
                for place in places:
                    owner = 0 if table.replicated else place.rank
                    self.lanes[owner] += [
                        FeatureShard(feature, stripe, place) for feature in features
                    ]
        shards = [tables[lane.feature].shards[lane.place] for lane in self.lanes[comm.rank]]
        self.local = Lanes(shards, kernel)
        self._tops = {
            table: torch.tensor([stripe[0].rows[0] for stripe in table.stripes], device=comm.device)
            for table in readers
            if len(table.stripes) > 1
        }

    def select(self, features: Sequence[Feature]) -> list[list[Selection]]:
        """What each lane of each owner is to get."""
        stripes = {
            index: _bucketize(features[index], self._tops[table], table)
            if table in self._tops
            else [Selection(features[index].ids, features[index].lengths, None)]
            for index, table in self.tables.items()
        }
        return [[stripes[lane.feature][lane.stripe] for lane in lanes] for lanes in self.lanes]

    def input_dist(
        self,
        sent: list[list[Selection]],
        weights: Sequence[Tensor] | None,
        bag_counts: list[int],
        id_totals: list[int],
    ) -> Delivery:
        """Exchange the ids. The last two arguments say how much each source sends here."""
        lanes = len(self.local.shards)
        pieces = [[part.lengths for part in parts] + [part.ids for part in parts] for parts in sent]
        sizes = [lanes * bags + ids for bags, ids in zip(bag_counts, id_totals, strict=True)]
        messages = self.send(pieces, sizes, torch.int64)
        lengths = [
            message[: lanes * bags].view(lanes, bags)
            for message, bags in zip(messages, bag_counts, strict=True)
        ]
        id_counts = [own.sum(1).tolist() for own in lengths]
        ids = [message[own.numel() :] for message, own in zip(messages, lengths, strict=True)]
        arrived = None
        if weights is not None:
            pieces = [
                [
                    weights[lane.feature][slice(None) if part.positions is None else part.positions]
                    for lane, part in zip(own, parts, strict=True)
                ]
                for own, parts in zip(self.lanes, sent, strict=True)
            ]
            arrived = _by_lane(self.send(pieces, id_totals, weights[0].dtype), id_counts)
        starts = [0, *accumulate(map(sum, zip(*id_counts, strict=True)))]
        all_lengths, all_ids = torch.cat(lengths, 1), _by_lane(ids, id_counts)
        bags = Bags(self.local, sum(bag_counts), all_lengths, all_ids, arrived, starts)
        return Delivery(sent, bags, bag_counts, id_counts)

    def send(
        self, pieces: Sequence[Sequence[Tensor]], receive: list[int], dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        """Send each rank its flat pieces, joined. Returns each rank's message to this one."""
        flat = [piece for own in pieces for piece in own]
        message = torch.cat(flat) if flat else torch.empty(0, device=self.comm.device)
        send = [sum(map(Tensor.numel, own)) for own in pieces]
        return self.comm.all_to_all(message.to(dtype), send, receive).split_with_sizes(receive)

    def output_dist(
        self, delivery: Delivery, results: Sequence[Tensor], dtype: torch.dtype, *, wide: bool
    ) -> list[tuple[FeatureShard, Selection, Tensor]]:
        """Return a result for each id to the rank that sent it: a row if `wide`, else a number.

        `results` has a tensor for each local lane. What comes back is listed for every lane.
        """
        by_lane = [
            result.split_with_sizes([counts[lane] for counts in delivery.id_counts])
            for lane, result in enumerate(results)
        ]
        pieces = [[lane[source].view(-1) for lane in by_lane] for source in range(self.comm.size)]
        sizes = [
            [len(p.ids) * (lane.place.width if wide else 1) for lane, p in zip(*own, strict=True)]
            for own in zip(self.lanes, delivery.sent, strict=True)
        ]
        messages = self.send(pieces, [sum(own) for own in sizes], dtype)
        return [
            (lane, part, values.view(-1, lane.place.width) if wide else values)
            for lanes, parts, message, own in zip(
                self.lanes, delivery.sent, messages, sizes, strict=True
            )
            for lane, part, values in zip(lanes, parts, message.split_with_sizes(own), strict=True)
        ]


def _bucketize(feature: Feature, tops: Tensor, table: Table) -> list[Selection]:
    ids, lengths, _ = feature
    places = ids
    if table.dynamic:
        places = torch.from_numpy(places_of(ids.cpu().numpy(), table.rows)).to(ids.device)
    stripe = torch.bucketize(places, tops, right=True).sub_(1)
    bag = torch.repeat_interleave(lengths, output_size=len(ids))
    cells = torch.bincount(bag.add_(stripe, alpha=len(lengths)), minlength=len(tops) * len(lengths))
    cells = cells.view(len(tops), len(lengths))
    order = torch.argsort(stripe.to(torch.int32), stable=True)
    sizes = cells.sum(1).tolist()
    local = (ids if table.dynamic else ids - tops.index_select(0, stripe)).index_select(0, order)
    parts = zip(local.split_with_sizes(sizes), cells, order.split_with_sizes(sizes), strict=True)
    return [Selection(*part) for part in parts]


def _by_lane(messages: Sequence[Tensor], counts: list[list[int]]) -> Tensor:
    """Values that came source after source, reordered lane after lane."""
    if len(messages) == 1 or not counts[0]:
        return messages[0]
    by_source = [m.split_with_sizes(own) for m, own in zip(messages, counts, strict=True)]
    return torch.cat([piece for lane in zip(*by_source, strict=True) for piece in lane])
