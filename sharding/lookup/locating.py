"""From the ids that reach a dynamic or cached shard to their rows in its memory."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.kernels.bags import Bags
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.storage.key_index import table_full
from shardwright.sharding.storage.row_store import Access
from shardwright.sharding.tables.table import Shard, Table


class Locator:
    """Asks the row stores of a route's remapped tables. Sums are in `dtype`."""

    def __init__(self, route: Route, comm: Communicator, dtype: torch.dtype) -> None:
        self.tables = list(dict.fromkeys(table for table in route.tables if table.remapped))
        self._shards = route.local_shards
        self._comm = comm
        self._dtype = dtype

    def locate(self, bags: Bags, learning: Collection[Table], *, training: bool) -> Bags:
        """`bags` with rows in memory for ids. A key without a row gets zeros, and a weight of 0.

        Collective: a full table or a disk error raises on every rank.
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
        assert bags.occurrences is not None
        ids, occurrences = torch.stack([bags.ids, bags.occurrences]).cpu().numpy()
        weights = bags.weights
        for shard, span in self._remapped_spans(bags):
            table = shard.table
            access = Access(table.clock, table.pinned_from, table in learning, training)
            rows, absent = shard.store.locate(ids[span], occurrences[span], access)
            ids[span] = rows
            if len(absent) and access.learning:
                if weights is None:
                    weights = torch.ones_like(bags.ids, dtype=self._dtype)
                elif weights.is_inference():  # they were prefetched in inference mode
                    weights = weights.clone()
                weights[absent + span.start] = 0
        rows_in_memory = torch.from_numpy(ids).to(bags.ids.device)
        return replace(bags, ids=rows_in_memory, weights=weights, occurrences=None)

    def prefetch(self, bags: Bags) -> None:
        """Start to read the rows that these bags will need."""
        ids = bags.ids.cpu().numpy()
        for shard, span in self._remapped_spans(bags):
            shard.store.prefetch(ids[span])

    def _remapped_spans(self, bags: Bags) -> Iterator[tuple[Shard, slice]]:
        """Each remapped shard that has ids, and where they are."""
        for number, shard in enumerate(self._shards):
            if shard.table.remapped:
                _, span = bags.spans(range(number, number + 1))
                if span.start < span.stop:
                    yield shard, span


def _refuse_full_tables(tables: Sequence[Table], keys: Sequence[int]) -> None:
    """Shards have room to spare, so only the `keys` of all ranks show that a table is full."""
    full = [table for table, count in zip(tables, keys, strict=True) if count > table.rows]
    for table in full:
        for shard in table.local_shards:
            shard.store.undo()
    if full:
        raise table_full(full[0].name)
