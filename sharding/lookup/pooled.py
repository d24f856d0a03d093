"""Bags: owners pool the rows that they hold, and the rank that asked puts the pieces together.

Gradients are divided by the number of ranks, as DistributedDataParallel does for the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.sharding.kernels import cpu, portable
from shardwright.sharding.kernels.bags import BagsGradient, ShardBags
from shardwright.sharding.lookup.autograd_edge import TableSource, wanted
from shardwright.sharding.lookup.base import Call, Lookup, Options
from shardwright.sharding.lookup.input_dist import Delivery, Feature, Route
from shardwright.sharding.lookup.output_dist import OutputLayout


class PooledLookup(Lookup):
    """Returns [bags, the features' dims side by side]."""

    def __init__(
        self,
        path: str,
        source: TableSource,
        means: Sequence[bool],
        options: Options,
    ) -> None:
        super().__init__(path, source, options)
        self._means = means
        self.edges = [0, *accumulate(table.dim for table in self.tables)]
        self._output_layouts = {
            route: OutputLayout(route, self.edges, compiled=self.kernel is cpu)
            for route in self.routes
        }

    def __call__(
        self, read_input: Callable[[], Sequence[Feature]], *, training: bool = True
    ) -> Tensor:
        call = self.begin(read_input, training=training)
        weights = [feature.weights for feature in call.features] if call.weights_learn else []
        if weights:  # a rank whose own weights need no gradient must still help with the others'
            weights.append(torch.empty(0, device="cpu", requires_grad=True))
        sums: Tensor = _Pool.apply(self, call, call.autograd_edge, *weights)
        if not any(self._means):
            return sums
        # A mean is over the whole bag, whose length only the rank that asked knows.
        divisors = [
            (feature.lengths.clamp(min=1) if mean else torch.ones_like(feature.lengths))
            .unsqueeze(1)
            .to(sums.dtype)
            .expand(-1, table.dim)
            for feature, mean, table in zip(call.features, self._means, self.tables, strict=True)
        ]
        return sums / torch.cat(divisors, 1)

    def pool(self, call: Call) -> Tensor:
        count = len(call.features[0].lengths)
        output = torch.empty(count, self.edges[-1], dtype=self.dtype, device=self.comm.device)
        for route, delivery in call.deliveries:
            bags, kernel = delivery.bags, route.local.kernel
            pooled = kernel.pool(bags) if kernel else portable.pool(bags, self.dtype)
            at_owner, at_source = self._sizes(route, delivery, count)
            message = pooled.view(-1).to(self.wire_dtype(route))
            self._output_layouts[route].unpack(
                route.comm.all_to_all(message, at_owner, at_source), output
            )
        return output

    def record(self, call: Call, gradient: Tensor) -> list[BagsGradient]:
        """Start sending the output's gradient to the owners, which keep it until the step."""
        count, scale, records = len(gradient), 1 / self.comm.size, []
        call.expect_gradients()
        for route, delivery in call.deliveries:
            at_owner, at_source = self._sizes(route, delivery, count)
            message = self._output_layouts[route].pack(gradient, scale, self.wire_dtype(route))
            awaitable = route.comm.all_to_all_async(message, at_source, at_owner)
            records.append(BagsGradient(delivery.bags, awaitable, self.dtype))
            learning = [shard for shard in route.local.of_shard if shard.table in call.learning]
            for shard in learning:
                shard.gradient.defer(ShardBags(records[-1], route.local.of_shard[shard]))
            if not learning:
                awaitable.wait()  # no step will
        return records

    def weights_gradients(self, call: Call, records: list[BagsGradient]) -> list[Tensor | None]:
        """The gradient of each feature's per-sample weights, on the rank that gave them."""
        totals = [torch.zeros_like(feature.ids, dtype=self.dtype) for feature in call.features]
        for (route, delivery), record in zip(call.deliveries, records, strict=True):
            results = portable.weights_gradient(record)
            for lane, part, values in route.output_dist(delivery, results, self.dtype, wide=False):
                if part.positions is None:
                    totals[lane.feature].add_(values)
                else:
                    totals[lane.feature].index_add_(0, part.positions, values)
        return [
            None if feature.weights is None else total.mul_(self.comm.size)
            for feature, total in zip(call.features, totals, strict=True)
        ]

    def _sizes(self, route: Route, delivery: Delivery, count: int) -> tuple[list[int], list[int]]:
        """Values that pass between this rank and each other: as an owner, and as a source."""
        at_owner = [bags * route.local.edges[-1] for bags in delivery.bag_counts]
        return at_owner, [count * width for width in self._output_layouts[route].widths]


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: PooledLookup, call: Call, *inputs: Tensor | None) -> Tensor:
        ctx.lookup, ctx.call = lookup, call
        return lookup.pool(call)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call if wanted(ctx) else replace(ctx.call, learning=frozenset())
        records = ctx.lookup.record(call, gradient)
        weights = [*ctx.lookup.weights_gradients(call, records), None] if call.weights_learn else []
        return None, None, None, *weights
