"""Where in a shard's memory the row of an id is. Kernels and optimizers see that memory alone."""

from typing import NamedTuple, Protocol

import numpy as np

from shardwright.errors import ShardwrightError
from shardwright.sharding.storage.cache import Cache
from shardwright.sharding.storage.hash_index import Integers
from shardwright.sharding.storage.key_index import KeyIndex


class Access(NamedTuple):
    """When rows are looked up, and what for."""

    clock: int  # see `Table.clock`
    pinned_from: int  # rows that were looked up at this time or later must stay where they are
    learning: bool  # a gradient is to come
    training: bool  # the module is in training mode


class Located(NamedTuple):
    rows: Integers  # [ids], in memory
    absent: Integers  # the positions of the ids that have no row, and read zeros from a spare one


class RowStore(Protocol):
    """A row stays where `locate` has put it for as long as it is pinned."""

    @property
    def keys(self) -> int:
        """The number of keys that have a row, or 0 if ids are row numbers."""

    @property
    def newest_evicted(self) -> int:
        """The latest time at which a row that has since left the memory was looked up."""

    def locate(self, ids: Integers, occurrences: Integers, access: Access) -> Located:
        """Bring the rows of `ids` [n] into memory. Each stands for `occurrences` [n] lookups."""

    def prefetch(self, ids: Integers) -> None:
        """Start whatever slow work the next `locate` of these ids would do."""

    def undo(self) -> None:
        """Take back the keys that the last `locate` admitted, since its lookup has failed."""


class ResidentRows:
    """All rows are in memory, and an id is a row number."""

    keys = 0
    newest_evicted = -1

    def locate(self, ids: Integers, occurrences: Integers, access: Access) -> Located:
        return Located(ids, absent=ids[:0])

    def prefetch(self, ids: Integers) -> None:
        pass

    def undo(self) -> None:
        pass


class CachedRows:
    """The memory is a cache of a larger store."""

    keys = 0

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    @property
    def newest_evicted(self) -> int:
        return self._cache.newest_evicted

    def locate(self, ids: Integers, occurrences: Integers, access: Access) -> Located:
        cache = self._cache
        slots = cache.slots_of(ids, access.clock, access.pinned_from, learning=access.learning)
        if access.learning:
            cache.lookups += int(occurrences.sum())
        return Located(slots, absent=ids[:0])

    def prefetch(self, ids: Integers) -> None:
        self._cache.prefetch(ids)

    def undo(self) -> None:
        pass


class RowValues(Protocol):
    """The values of a shard, which change as keys come and go. See `Shard`."""

    def forget_rows(self, rows: Integers) -> None: ...
    def init_rows(self, rows: Integers, keys: Integers) -> None: ...
    def zero_rows(self, rows: Integers) -> None: ...


class KeyedRows:
    """An id is a key, to which `index` gives one of the rows of `inner`."""

    def __init__(self, index: KeyIndex, inner: RowStore, values: RowValues) -> None:
        self._index = index
        self._inner = inner
        self._values = values

    @property
    def keys(self) -> int:
        return self._index.rows.size

    @property
    def newest_evicted(self) -> int:
        return max(self._index.newest_evicted, self._inner.newest_evicted)

    def locate(self, ids: Integers, occurrences: Integers, access: Access) -> Located:
        rows, new = self._rows_of(ids, occurrences, access)
        absent = np.flatnonzero(rows < 0)
        rows[absent] = self._index.rows.capacity  # the spare row
        try:
            memory_rows = self._inner.locate(rows, occurrences, access).rows
        except ShardwrightError:
            if len(new):  # the new keys would keep what their rows held before
                self._index.undo()
            raise
        if len(new):
            self._values.init_rows(memory_rows[new], ids[new])
        if len(absent):
            self._values.zero_rows(memory_rows[absent[:1]])
        return Located(memory_rows, absent)

    def _rows_of(
        self, keys: Integers, occurrences: Integers, access: Access
    ) -> tuple[Integers, Integers]:
        """The row of each of `keys` [n], or -1, and a position of each newly admitted key."""
        index = self._index
        if access.learning and access.training:
            admission = index.admit(keys, occurrences, access.clock, access.pinned_from)
            if len(admission.evicted):
                self._values.forget_rows(admission.evicted)
            return admission.rows, admission.new
        rows = index.rows.find(keys)
        if access.learning:
            index.rows.stamps[rows[rows >= 0]] = access.clock
        return rows, rows[:0]

    def prefetch(self, ids: Integers) -> None:
        rows = self._index.rows.find(ids)
        self._inner.prefetch(rows[rows >= 0])

    def undo(self) -> None:
        self._index.undo()
