"""A module's lookup, through its three stages: `input_dist`, `compute` and `output_dist`.

Gradients are divided by the number of ranks, as DistributedDataParallel does for the rest.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright import stopwatch
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.kernels.bags import Bags, BagsGradient
from shardwright.sharding.kernels.choice import make_kernel
from shardwright.sharding.lookup.autograd_edge import (
    GradientTargets,
    TableSource,
    needs_table_gradients,
)
from shardwright.sharding.lookup.features import MOST_IDS, Features
from shardwright.sharding.lookup.input_dist import Delivery, InputDist, ReadBatch
from shardwright.sharding.lookup.locating import Locator
from shardwright.sharding.lookup.output_dist import OutputDist, Receive
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.lookup.routers.choice import make_router
from shardwright.sharding.lookup.routers.protocol import FetchedBuckets
from shardwright.sharding.tables.table import Table


@dataclass(frozen=True)
class Options:
    """How lookups run."""

    kernel: str = "auto"
    exchange_dtype: torch.dtype | None = None  # None: the precision of the sums


@dataclass(frozen=True, eq=False)
class LookupCall:
    """What backward needs of one lookup."""

    number: int  # the same on all ranks, and no other lookup's
    delivery: Delivery
    bags: Bags  # with rows in memory for ids
    targets: GradientTargets
    clocks: dict[Table, int]  # of the remapped tables, when their rows were located


class Lookup:
    """The lookups of the module at `path`, whose feature i reads `source.tables[i]`.

    The row `padding`, if any, gets no gradient. See `OutputDist` for `gradients_wait`.
    """

    def __init__(
        self,
        path: str,
        source: TableSource,
        options: Options,
        *,
        pooled: bool,
        gradients_wait: bool = False,
        padding: int | None = None,
    ) -> None:
        name = f"'{path}'" if path else "the model"
        self.tables = source.tables
        self.comm = self.tables[0].comm
        self.dtype = functools.reduce(torch.promote_types, {t.exact_dtype for t in self.tables})
        self._source = source
        self._padding = padding
        self._gradient_scale = 1 / self.tables[0].all_ranks.size
        route = Route(self.tables, pooled=pooled)
        self._input_dist = InputDist(name, route, make_router(options.kernel, route, self.dtype))
        self._locator = Locator(route, self.comm.named(f"the lookup of {name}"), self.dtype)
        self._kernel = make_kernel(options.kernel, self.tables, route.local_shards, self.dtype)
        self._output_dist = OutputDist(
            name,
            self.comm,
            self.dtype,
            options.exchange_dtype or self.dtype,
            gradients_wait=gradients_wait,
        )
        self._shard_numbers = {shard.gradient: n for n, shard in enumerate(route.local_shards)}
        self._any_cached = any(table.cache_rows for table in self.tables)

    def start(self, read_batch: ReadBatch, *, training: bool = True) -> "Pending":
        """Run the lookup until its vectors are on their way. If a batch is bad, all ranks raise."""
        targets = None

        def read() -> Features:
            nonlocal targets
            targets = self._source.gradient_targets()  # it may raise, on this rank alone
            return read_batch()

        with stopwatch.LOOKUPS:
            features, delivery = self._input_dist(read)
            assert targets is not None
            number = self.comm.calls
            bags = delivery.bags
            if self._locator.tables:
                bags = self._locator.locate(bags, targets.tables, training=training)
            compute = functools.partial(self._kernel.pool_into, bags)
            receive = self._output_dist.send_vectors(delivery, compute)
        clocks = {table: table.clock for table in self._locator.tables}
        return Pending(self, LookupCall(number, delivery, bags, targets, clocks), features, receive)

    def prefetch(self, read_batch: ReadBatch) -> None:
        """Run `input_dist` for a later call, and have the owners start to read its cached rows."""
        with stopwatch.LOOKUPS:
            delivery = self._input_dist.prefetch(read_batch)
            if delivery is not None and self._any_cached:
                self._locator.prefetch(delivery.bags)

    def backward(self, call: LookupCall, gradient: Tensor) -> None:
        """Send the output's gradient to the owners, which keep it until the step. Collective."""
        with stopwatch.LOOKUPS:
            scatter = call.delivery.buckets.scatter_gradient
            write = functools.partial(scatter, gradient, self._gradient_scale)
            details = f"of call {call.number}, for the learning tables {call.targets.digest:08x}"
            on_sent = functools.partial(self._keep_gradient, call)
            self._output_dist.send_gradient(call.delivery, write, details, on_sent)

    def _keep_gradient(self, call: LookupCall, receive: Receive) -> None:
        kernel = self._kernel
        fusable = self._padding is None and len(call.bags.ids) <= MOST_IDS
        gradient = BagsGradient(
            kernel, call.bags, receive, self._shard_numbers, self._padding, fusable
        )
        for table in call.targets.tables:
            table.expect_gradient(looked_up_at=call.clocks[table] if table.remapped else None)
        for table in call.targets.tables:
            for shard in table.local_shards:
                shard.gradient.defer(gradient)


class Pending:
    """A lookup whose vectors are on their way."""

    def __init__(
        self, lookup: Lookup, call: LookupCall, features: Features, receive: Receive
    ) -> None:
        self._lookup = lookup
        self._call = call
        self._receive = receive
        self._learning_weights = features.weights if features.weights_learn else None
        self.features = features
        self.buckets = call.delivery.buckets

    def wait(self) -> Tensor:
        """The output, as `Buckets.assemble` gives it. Call it in the grad mode of `start`."""
        call = self._call
        output: Tensor = _Assemble.apply(
            self._lookup, call, self._receive, call.targets.edge, self._learning_weights
        )
        return output


@runs_eagerly
class _Assemble(torch.autograd.Function):
    """It joins the graph at `wait`, so its backward runs before that of what was done meanwhile."""

    @staticmethod
    def forward(
        ctx: Any,
        lookup: Lookup,
        call: LookupCall,
        receive: Callable[[], Tensor],
        autograd_edge: Tensor,
        weights: Tensor | None,
    ) -> Tensor:
        vectors = receive()
        ctx.lookup = lookup
        ctx.call = call
        ctx.fetched_rows = None if weights is None else vectors
        with stopwatch.LOOKUPS:
            return call.delivery.buckets.assemble(vectors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if needs_table_gradients(ctx):
            ctx.lookup.backward(ctx.call, gradient)
        weights_gradient = None
        if ctx.fetched_rows is not None:
            buckets = cast(FetchedBuckets, ctx.call.delivery.buckets)
            weights_gradient = buckets.weights_gradient(ctx.fetched_rows, gradient)
        return None, None, None, None, weights_gradient
