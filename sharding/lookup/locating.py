"""From the ids that reach a dynamic or cached shard to their rows in its memory."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.kernels.bags import Bags
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.storage.hash_index import Integers
from shardwright.sharding.storage.key_index import table_full
from shardwright.sharding.storage.row_store import Access
from shardwright.sharding.tables.table import Shard, Table
from shardwright.sharding.transfer import download, upload


class _HostIds(NamedTuple):
    """What the row stores, whose indexes are on the host, need of `Bags`."""

    shard_starts: Integers  # [shards + 1]: the first id of each shard
    ids: Integers
    occurrences: Integers


def _read_ids(bags: Bags) -> _HostIds:
    """This is the one wait for the device that a dynamic or cached table adds to a lookup."""
    assert bags.occurrences is not None
    parts = [bags.offsets.index_select(0, bags.starts), bags.ids, bags.occurrences]
    if not bags.ids.is_cpu:
        joined = download(torch.cat(parts))()
        parts = list(joined.split_with_sizes([len(part) for part in parts]))
    return _HostIds(*(part.long().numpy() for part in parts))


class Locator:
    """Asks the row stores of a route's remapped tables. Sums are in `dtype`."""

    def __init__(self, route: Route, comm: Communicator, dtype: torch.dtype) -> None:
        self.tables = list(dict.fromkeys(table for table in route.tables if table.remapped))
        self._shards = route.local_shards
        self._comm = comm
        self._dtype = dtype
        self._prefetched: WeakKeyDictionary[Bags, _HostIds] = WeakKeyDictionary()

    def locate(self, bags: Bags, learning: Collection[Table], *, training: bool) -> Bags:
        """`bags` with rows in memory for ids. A key without a row gets zeros, and a weight of 0.

        Collective: a full table, a full cache or a disk error raises on every rank.
        """
        failure = None
        try:
            bags = self._locate(bags, learning, training=training)
        except ShardwrightError as error:
            failure = error
        keys = [table.keys_here() for table in self.tables]
        evictions = [table.newest_evicted_here() for table in self.tables]
        reports = self._comm.all_gather_ints([failure is not None, *keys, *evictions])
        keys_by_rank, evictions_by_rank = np.split(reports[:, 1:], 2, axis=1)
        for table, newest in zip(self.tables, evictions_by_rank.max(0).tolist(), strict=True):
            table.newest_evicted = newest
        if reports[:, 0].any():
            self._comm.raise_first(failure)
        _refuse_full_tables(self.tables, keys_by_rank.sum(0).tolist())
        return bags

    def _locate(self, bags: Bags, learning: Collection[Table], *, training: bool) -> Bags:
        on_host = self._prefetched.pop(bags, None) or _read_ids(bags)
        rows = on_host.ids.copy()
        unweighted = []
        for shard, span in self._remapped_spans(on_host):
            table = shard.table
            access = Access(table.clock, table.pinned_from, table in learning, training)
            rows[span], absent = shard.store.locate(
                on_host.ids[span], on_host.occurrences[span], access
            )
            if len(absent) and access.learning:
                unweighted.append(absent + span.start)
        device = bags.ids.device
        weights = bags.weights
        if unweighted:
            if weights is None:
                weights = torch.ones_like(bags.ids, dtype=self._dtype)
            weights = weights.index_fill(0, upload(np.concatenate(unweighted), device), 0)
        return replace(bags, ids=upload(rows, device), weights=weights, occurrences=None)

    def prefetch(self, bags: Bags) -> None:
        """Start to read the rows that these bags will need."""
        on_host = self._prefetched[bags] = _read_ids(bags)
        for shard, span in self._remapped_spans(on_host):
            shard.store.prefetch(on_host.ids[span])

    def _remapped_spans(self, on_host: _HostIds) -> Iterator[tuple[Shard, slice]]:
        """Each remapped shard that has ids, and where they are."""
        spans = pairwise(on_host.shard_starts.tolist())
        for shard, (start, stop) in zip(self._shards, spans, strict=True):
            if shard.table.remapped and start < stop:
                yield shard, slice(start, stop)


def _refuse_full_tables(tables: Sequence[Table], keys: Sequence[int]) -> None:
    """Shards have room to spare, so only the `keys` of all ranks show that a table is full."""
    full = [table for table, count in zip(tables, keys, strict=True) if count > table.rows]
    for table in full:
        for shard in table.local_shards:
            shard.store.undo()
    if full:
        raise table_full(full[0].name)
