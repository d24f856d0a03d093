"""A vector for each id, as from `nn.Embedding`. Only the rows asked for travel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.sharding.kernels.portable import rows_of
from shardwright.sharding.lookup.autograd_edge import TableSource
from shardwright.sharding.lookup.base import Call, Lookup, Options
from shardwright.sharding.lookup.input_dist import Delivery, Feature, Route
from shardwright.sharding.tables.gradient import coalesce


class SequenceLookup(Lookup):
    """Returns [ids, dim] for each feature. The row `padding`, if any, gets no gradient."""

    def __init__(
        self, path: str, source: TableSource, padding: int | None, options: Options
    ) -> None:
        super().__init__(path, source, options)
        self._padding = padding

    def __call__(self, read_ids: Callable[[], Sequence[Tensor]]) -> tuple[Tensor, ...]:
        # To the routes, a rank's ids for a feature are one bag.
        call = self.begin(lambda: [Feature(i, i.new_tensor([len(i)]), None) for i in read_ids()])
        vectors: tuple[Tensor, ...] = _Fetch.apply(self, call, call.autograd_edge)
        return vectors

    def fetch(self, call: Call) -> tuple[Tensor, ...]:
        outputs = tuple(
            feature.ids.new_empty((len(feature.ids), table.dim), dtype=table.dtype)
            for feature, table in zip(call.features, self.tables, strict=True)
        )
        for route, delivery in call.deliveries:
            rows = rows_of(delivery.bags)
            for lane, part, values in route.output_dist(
                delivery, rows, self.wire_dtype(route), wide=True
            ):
                columns = outputs[lane.feature][:, slice(*lane.place.columns)]
                if part.positions is None:
                    columns.copy_(values)
                else:
                    columns.index_copy_(0, part.positions, values.to(columns.dtype))
        return outputs

    def record(self, call: Call, gradients: Sequence[Tensor]) -> None:
        call.expect_gradients()
        scaled = [gradient.to(self.dtype) / self.comm.size for gradient in gradients]
        for route, delivery in call.deliveries:
            arrived = self._send_back(route, delivery, scaled)
            lanes = zip(route.local.shards, _lane_ids(delivery), arrived, strict=True)
            for shard, ids, vectors in lanes:
                if shard.table not in call.learning:
                    continue
                sources = None
                if self._padding is not None:
                    sources = (ids != self._padding - shard.place.rows[0]).nonzero().view(-1)
                    ids = ids[sources]
                shard.gradient.add_rows(coalesce(ids, vectors, sources))

    def _send_back(self, route: Route, delivery: Delivery, gradients: list[Tensor]) -> list[Tensor]:
        """For each local lane, the gradient of each of its ids."""
        pieces = [
            [
                gradients[lane.feature][
                    slice(None) if part.positions is None else part.positions,
                    slice(*lane.place.columns),
                ].reshape(-1)
                for lane, part in zip(lanes, parts, strict=True)
            ]
            for lanes, parts in zip(route.lanes, delivery.sent, strict=True)
        ]
        widths = [shard.place.width for shard in route.local.shards]
        sizes = [[n * w for n, w in zip(own, widths, strict=True)] for own in delivery.id_counts]
        messages = route.send(pieces, [sum(own) for own in sizes], self.wire_dtype(route))
        by_source = [m.split_with_sizes(own) for m, own in zip(messages, sizes, strict=True)]
        return [
            torch.cat([parts[lane] for parts in by_source]).view(-1, width).to(self.dtype)
            for lane, width in enumerate(widths)
        ]


def _lane_ids(delivery: Delivery) -> list[Tensor]:
    bags = delivery.bags
    return [bags.ids[bags.span(range(lane, lane + 1))] for lane in range(len(bags.lanes.shards))]


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, lookup: SequenceLookup, call: Call, autograd_edge: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.lookup, ctx.call = lookup, call
        return lookup.fetch(call)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        ctx.lookup.record(ctx.call, gradients)
        return None, None, None
