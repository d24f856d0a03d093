"""The first half of every lookup: check the input, agree with the other ranks, deliver the ids."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.kernels import portable
from shardwright.sharding.kernels.choice import fused_kernel
from shardwright.sharding.lookup import locating
from shardwright.sharding.lookup.autograd_edge import TableSource
from shardwright.sharding.lookup.input_dist import Delivery, Feature, Route, Selection
from shardwright.sharding.storage.key_index import table_full
from shardwright.sharding.tables.table import Table


@dataclass(frozen=True)
class Options:
    """How lookups run."""

    kernel: str = "auto"
    exchange_dtype: torch.dtype | None = None  # None: the precision of the sums


class _Header(NamedTuple):
    """What each rank tells each other one at the start of a call."""

    module: int
    failed: int
    bags: int
    ids: int
    weighted: int
    weights_learn: int


@dataclass(frozen=True)
class Call:
    """One call of a module, with its ids delivered."""

    features: Sequence[Feature]
    deliveries: list[tuple[Route, Delivery]]
    learning: frozenset[Table]
    weights_learn: bool  # on any rank
    autograd_edge: Tensor
    clocks: dict[Table, int]

    def expect_gradients(self) -> None:
        for table in self.learning:
            table.expect_gradient(looked_up_at=self.clocks.get(table))


class Lookup:
    """The routes of one module, whose feature i reads `source.tables[i]`."""

    def __init__(self, path: str, source: TableSource, options: Options) -> None:
        self.path, self._source = path, source
        self.tables = source.tables
        self.comm = self.tables[0].comm
        self.dtype = self.tables[0].exact_dtype
        self._key = zlib.crc32(path.encode())
        self._exchange_dtype = options.exchange_dtype or self.dtype
        device = self.comm.device
        kernels = {fused_kernel(options.kernel, device, table.dtype) for table in self.tables}
        self.kernel = kernels.pop() if len(kernels) == 1 else None
        self._limits = np.array(
            [2**64 - 1 if t.dynamic else t.rows - 1 for t in self.tables], np.uint64
        )
        self._remapped = list(dict.fromkeys(table for table in self.tables if table.remapped))
        self.routes = []
        for replicated, comm in ((False, self.comm), (True, Communicator(device, alone=True))):
            own = {i: t for i, t in enumerate(self.tables) if t.replicated == replicated}
            if own:
                self.routes.append(Route(own, comm, self.kernel))

    def wire_dtype(self, route: Route) -> torch.dtype:
        return self._exchange_dtype if route.comm is self.comm else self.dtype

    def begin(self, read_input: Callable[[], Sequence[Feature]], *, training: bool = True) -> Call:
        """Deliver the ids that `read_input` gives. If it or they are bad, all ranks raise."""
        call = self._deliver(read_input)
        if self._remapped:
            self._locate(call, training)
        return call

    def prefetch(self, read_input: Callable[[], Sequence[Feature]]) -> None:
        """Have the owners start to read from disk what a later call will need. Collective."""
        if any(table.cache_rows for table in self._remapped):
            with torch.no_grad():
                locating.prefetch(self._deliver(read_input).deliveries[0][1].bags)

    def _locate(self, call: Call, training: bool) -> None:
        """The ranks then compare notes, so that a full table or a failing disk stops them all."""
        (route, delivery), failure = call.deliveries[0], None
        try:
            bags = locating.locate(delivery.bags, call.learning, training=training)
            if call.weights_learn:  # backward reads the rows, which may have left a cache by then
                bags = replace(bags, rows=portable.rows_of(bags))
            call.deliveries[0] = route, replace(delivery, bags=bags)
        except ShardwrightError as error:
            failure = error
        own = [[table.keys_here(), table.newest_evicted_here()] for table in self._remapped]
        notes = self.comm.all_to_all_ints([[failure is not None, *chain(*own)]] * self.comm.size)
        failures, *columns = zip(*notes, strict=True)
        for table, evicted in zip(self._remapped, columns[1::2], strict=True):
            table.newest_evicted = max(evicted)
        if any(failures):
            with self.comm.raising_on_all_ranks():
                if failure:
                    raise failure
        over = [
            t for t, keys in zip(self._remapped, columns[::2], strict=True) if sum(keys) > t.rows
        ]
        for shard in (shard for table in over for shard in table.shards.values()):
            assert shard.key_index is not None
            shard.key_index.undo()
        if over:
            raise table_full(over[0].name)

    def _deliver(self, read_input: Callable[[], Sequence[Feature]]) -> Call:
        failure = None
        features: Sequence[Feature] = ()
        sent: list[list[list[Selection]]] = []
        try:
            features = read_input()
            self._check_ids(features)
            learning, edge = self._source.gradient_targets()
            sent = [route.select(features) for route in self.routes]
        except ShardwrightError as error:
            failure = str(error)
        headers = self._agree(features, sent, failure)
        weights = None
        if any(header.weighted for header in headers):
            weights = [
                torch.ones_like(f.ids, dtype=self.dtype)
                if f.weights is None
                else f.weights.detach().to(self.dtype)
                for f in features
            ]
        deliveries = []
        for route, selections in zip(self.routes, sent, strict=True):
            if route.comm is self.comm:
                bags, ids = [h.bags for h in headers], [h.ids for h in headers]
            else:
                bags, ids = [len(features[0].lengths)], [sum(len(s.ids) for s in selections[0])]
            deliveries.append((route, route.input_dist(selections, weights, bags, ids)))
        weights_learn = any(header.weights_learn for header in headers)
        return Call(
            features,
            deliveries,
            learning,
            weights_learn,
            edge,
            {t: t.clock for t in self._remapped},
        )

    def _check_ids(self, features: Sequence[Feature]) -> None:
        ends = np.cumsum([0, *(feature.ids.shape[0] for feature in features)])
        filled = np.flatnonzero(ends[1:] > ends[:-1])
        ids = torch.cat([feature.ids for feature in features]).cpu().numpy()
        # Unsigned, a negative id is too large as well.
        largest = np.maximum.reduceat(ids.view(np.uint64), ends[filled])
        for index in np.flatnonzero(largest > self._limits[filled]):
            table = self.tables[filled[index]]
            raise ShardwrightError(
                f"id {largest.view(np.int64)[index]} is out of range for table '{table.name}', "
                f"which has rows 0 to {table.rows - 1}"
            )

    def _agree(
        self, features: Sequence[Feature], sent: list[list[list[Selection]]], failure: str | None
    ) -> list[_Header]:
        ids = [0] * self.comm.size
        if sent and self.routes[0].comm is self.comm:
            ids = [sum(part.ids.numel() for part in parts) for parts in sent[0]]
        weights = [feature.weights for feature in features if feature.weights is not None]
        learn = torch.is_grad_enabled() and any(own.requires_grad for own in weights)
        bags = len(features[0].lengths) if features else 0
        rows = [_Header(self._key, failure is not None, bags, n, bool(weights), learn) for n in ids]
        headers = [_Header(*row) for row in self.comm.all_to_all_ints(rows)]
        if any(header.failed or header.module != self._key for header in headers):
            reports = self.comm.all_gather_json([self.path, failure])
            calls = ", ".join(f"'{path}' on rank {r}" for r, (path, _) in enumerate(reports))
            raise ShardwrightError(
                next(
                    (message for _, message in reports if message),
                    f"every rank must call the sharded modules in the same order, but got {calls}",
                )
            )
        return headers
