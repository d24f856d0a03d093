"""From the ids that reach a dynamic or cached shard to their rows in its memory.

Each replica of a shard locates the ids of all replicas. So they all admit and evict the same keys,
keep each row in the same place, and have every row in memory that their summed gradient touches.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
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

    def of_shard(self, number: int) -> tuple[Integers, Integers]:
        """Its ids and their occurrences."""
        start, stop = self.shard_starts[number : number + 2]
        return self.ids[start:stop], self.occurrences[start:stop]


class _Wanted(NamedTuple):
    """The ids that have reached this rank, and those of each replica, in order, with its own."""

    own: _HostIds
    by_replica: list[_HostIds]


class _ShardIds(NamedTuple):
    """The ids of all replicas for one of a route's local shards."""

    number: int
    shard: Shard
    ids: Integers
    occurrences: Integers
    first: int  # where this replica's start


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
        self._comm = comm.whole
        self._shard_group = comm.members
        self._replicas = comm.replicas and comm.replicas.named("the replicas' exchange of ids")
        self._dtype = dtype
        self._prefetched: WeakKeyDictionary[Bags, _Wanted] = WeakKeyDictionary()

    def locate(self, bags: Bags, learning: Collection[Table], *, training: bool) -> Bags:
        """`bags` with rows in memory for ids. A key without a row gets zeros, and a weight of 0.

        Collective: a full table, a full cache or a disk error raises on every rank.
        """
        if self._replicas:
            learns = [table in learning for table in self.tables]
            self._comm.agree(f"with training={training}, and gradients for {learns}")
        wanted = self._prefetched.pop(bags, None) or self._gather_ids(bags)
        failure = None
        try:
            bags = self._locate(bags, wanted, learning, training=training)
        except ShardwrightError as error:
            failure = error
        keys = [table.keys_here() for table in self.tables]
        evictions = [table.newest_evicted_here() for table in self.tables]
        reports = self._comm.all_gather_ints([failure is not None, *keys, *evictions])
        keys_by_rank, evictions_by_rank = np.split(reports[:, 1:], 2, axis=1)
        for table, newest in zip(self.tables, evictions_by_rank.max(0).tolist(), strict=True):
            table.newest_evicted = newest
        if reports[:, 0].any():
            self._check_failed_alike(reports[:, 0])
            self._comm.raise_first(failure)
        _refuse_full_tables(self.tables, keys_by_rank[self._shard_group].sum(0).tolist())
        return bags

    def _check_failed_alike(self, failed: Integers) -> None:
        """Given whether each rank has failed, note if replicas have parted ways, as by a disk."""
        by_replica = failed.reshape(self._replicas.size if self._replicas else 1, -1)
        if (by_replica != by_replica[0]).any():
            for table in self.tables:
                table.replicas_differ = True

    def _gather_ids(self, bags: Bags) -> _Wanted:
        """Collective, if there are replicas."""
        own = _read_ids(bags)
        if self._replicas is None:
            return _Wanted(own, [own])
        remapped = np.array([shard.table.remapped for shard in self._shards], bool)
        counts = np.diff(own.shard_starts)
        kept = np.repeat(remapped, counts)
        starts = np.concatenate([[0], np.cumsum(counts * remapped)])
        message = np.concatenate([starts, own.ids[kept], own.occurrences[kept]])
        by_replica = [
            _HostIds(numbers[: len(starts)], *np.split(numbers[len(starts) :], 2))
            for numbers in self._replicas.all_gather_int_lists(message)
        ]
        return _Wanted(own, by_replica)

    def _locate(
        self, bags: Bags, wanted: _Wanted, learning: Collection[Table], *, training: bool
    ) -> Bags:
        rows = wanted.own.ids.copy()
        unweighted = []
        for number, shard, ids, occurrences, first in self._ids_by_shard(wanted):
            table = shard.table
            if table.replicas_differ:
                raise ShardwrightError(
                    f"the replicas of table '{table.name}' hold different rows, since a lookup has "
                    "failed on only some of them. Start again from a checkpoint."
                )
            access = Access(table.clock, table.pinned_from, table in learning, training)
            located, absent = shard.store.locate(ids, occurrences, access)
            start, stop = wanted.own.shard_starts[number : number + 2]
            end = first + stop - start
            rows[start:stop] = located[first:end]
            if len(absent) and access.learning:
                unweighted.append(absent[(first <= absent) & (absent < end)] + (start - first))
        device = bags.ids.device
        weights = bags.weights
        if unweighted:
            if weights is None:
                weights = torch.ones_like(bags.ids, dtype=self._dtype)
            weights = weights.index_fill(0, upload(np.concatenate(unweighted), device), 0)
        return replace(bags, ids=upload(rows, device), weights=weights, occurrences=None)

    def prefetch(self, bags: Bags) -> None:
        """Start to read the rows that these bags will need. Collective, if there are replicas."""
        wanted = self._prefetched[bags] = self._gather_ids(bags)
        for asked in self._ids_by_shard(wanted):
            asked.shard.store.prefetch(asked.ids)

    def _ids_by_shard(self, wanted: _Wanted) -> Iterator[_ShardIds]:
        """For each remapped shard that any replica has ids for."""
        for number, shard in enumerate(self._shards):
            if not shard.table.remapped:
                continue
            first = 0
            if self._replicas is None:
                ids, occurrences = wanted.own.of_shard(number)
            else:
                parts = [replica.of_shard(number) for replica in wanted.by_replica]
                ids, occurrences = map(np.concatenate, zip(*parts, strict=True))
                first = sum(len(earlier) for earlier, _ in parts[: self._replicas.rank])
            if len(ids):
                yield _ShardIds(number, shard, ids, occurrences, first)


def _refuse_full_tables(tables: Sequence[Table], keys: Sequence[int]) -> None:
    """Shards have room to spare, so only the `keys` of all ranks show that a table is full."""
    full = [table for table, count in zip(tables, keys, strict=True) if count > table.rows]
    for table in full:
        for shard in table.local_shards:
            shard.store.undo()
    if full:
        raise table_full(full[0].name)
