"""Which key has which row, in one shard of a dynamic table."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardwright.errors import ShardwrightError
from shardwright.planner.plan import Range
from shardwright.planner.specs.job import Dynamic
from shardwright.sharding.storage.hash_index import HashIndex, Integers
from shardwright.splitmix import splitmix

_MOST_SIGHTINGS = 2**31 - 1

# The columns of a key's entry: see `entries_of`.
KEY, AGE, SIGHTINGS = range(3)
ENTRY_WIDTH = 3


def places_of(keys: Integers, rows: int) -> Integers:
    """The table row that each of `keys` [n] hashes to. A key belongs to that row's stripe."""
    return (splitmix(keys) % np.uint64(rows)).view(np.int64)


def positions_in_stripe(keys: Integers, stripe: Range, rows: int) -> Integers:
    """The positions among `keys` [n] of those that belong to a `stripe` of a table of `rows`."""
    places = places_of(keys, rows)
    start, stop = stripe
    return np.flatnonzero((start <= places) & (places < stop))


class Admission(NamedTuple):
    rows: Integers  # of each key, or -1
    new: Integers  # the first position of each key that has just been given a row
    evicted: Integers


class KeyIndex:
    """The keys of one shard. A key is unknown, waiting to be admitted, or admitted with a row.

    Time is the table's clock, which counts optimizer steps. So the passes of a step count as one.
    """

    def __init__(self, name: str, capacity: int, rule: Dynamic) -> None:
        self._name = name
        self._rule = rule
        self.rows = HashIndex(capacity)
        self._waiting = HashIndex(capacity if rule.admit_after > 1 else 1)  # keys not yet admitted
        self._sighted: list[Integers] = []
        self._sighted_at = 0
        self._last_new = np.empty(0, np.int64)
        self.newest_evicted = -(2**31)

    def admit(
        self, keys: Integers, occurrences: Integers, clock: int, pinned_from: int
    ) -> Admission:
        """Note that training saw `keys` [n] so many times, and give rows to those that are due."""
        index = self.rows
        rows = index.find(keys)
        new = evicted = self._last_new = rows[:0]
        absent = np.flatnonzero(rows < 0)
        index.stamps[np.delete(rows, absent)] = clock
        if len(absent):
            unknown, first, inverse = np.unique(
                keys[absent], return_index=True, return_inverse=True
            )
            seen = np.repeat(keys[absent], occurrences[absent])
            due, sightings = self._due_for_admission(unknown, seen, clock)
            evicted = self._make_room(len(due), pinned_from)
            new_rows = index.add(unknown[due])
            new = absent[first[due]]
            self._last_new = new_rows
            index.stamps[new_rows] = clock
            index.counts[new_rows] = sightings
            rows_of_unknown = np.full(len(unknown), -1)
            rows_of_unknown[due] = new_rows
            rows[absent] = rows_of_unknown[inverse]
        if self._rule.eviction == "lfu":
            has_row = rows >= 0
            _add_sightings(index, np.repeat(rows[has_row], occurrences[has_row]))
        return Admission(rows=rows, new=new, evicted=evicted)

    def _due_for_admission(
        self, unknown: Integers, seen: Integers, clock: int
    ) -> tuple[Integers, Integers]:
        """Which `unknown` keys are admitted, and their sightings in earlier steps."""
        if self._rule.admit_after == 1:
            return np.arange(len(unknown)), np.zeros(len(unknown), np.int64)
        if clock != self._sighted_at:
            self._count_last_step()
            self._sighted_at = clock
        slots = self._waiting.find(unknown)
        sightings = np.where(slots < 0, 0, self._waiting.counts[slots])
        due = sightings >= self._rule.admit_after - 1
        self._waiting.remove(slots[due])
        self._sighted.append(seen[~due[unknown.searchsorted(seen)]])
        return np.flatnonzero(due), sightings[due]

    def _count_last_step(self) -> None:
        """Count the last step's sightings. Where too many keys wait, the stalest are forgotten."""
        if not self._sighted:
            return
        waiting = self._waiting
        seen = np.concatenate(self._sighted)
        self._sighted = []
        slots = waiting.find(seen)
        waiting.stamps[slots[slots >= 0]] = self._sighted_at
        # Asked for counts, NumPy sorts, which is many times as fast as its hashing.
        unknown = np.unique(seen[slots < 0], return_counts=True)[0]
        shortfall = waiting.size + len(unknown) - waiting.capacity
        if shortfall > 0:
            waiting.remove(waiting.victims(shortfall, self._sighted_at))
        new_slots = waiting.add(unknown[: waiting.capacity - waiting.size])
        waiting.stamps[new_slots] = self._sighted_at
        slots = waiting.find(seen)
        _add_sightings(waiting, slots[slots >= 0])

    def _make_room(self, count: int, pinned_from: int) -> Integers:
        """Evict keys until `count` rows are free, and return the rows that they had."""
        index = self.rows
        shortfall = index.size + count - index.capacity
        if shortfall <= 0:
            return np.empty(0, np.int64)
        if self._rule.eviction is None:
            raise table_full(self._name)
        victims = index.victims(shortfall, pinned_from, by_count=self._rule.eviction == "lfu")
        if len(victims) < shortfall:
            raise ShardwrightError(
                f"dynamic table '{self._name}' has {index.capacity:,} rows on a rank, and one step "
                "brings it more keys than that. Give it more rows (data.max_table_rows)."
            )
        self.newest_evicted = max(self.newest_evicted, int(index.stamps[victims].max()))
        index.remove(victims)
        return victims

    def expire(self, before: int, clock: int) -> None:
        """Forget the admitted and the waiting keys that were last seen `before` a time."""
        for index in (self.rows, self.index(clock, waiting=True)):
            used = index.used()
            stale = used[index.stamps[used] < before]
            if len(stale) and index is self.rows:
                self.newest_evicted = max(self.newest_evicted, int(index.stamps[stale].max()))
            index.remove(stale)

    def undo(self) -> None:
        """Take back the rows that the last `admit` gave out, since its lookup has failed."""
        self.rows.remove(self._last_new)
        self._last_new = self._last_new[:0]

    def index(self, clock: int, *, waiting: bool) -> HashIndex:
        """The index of the admitted keys, or of the `waiting` ones without the present step's."""
        if waiting and clock != self._sighted_at:
            self._count_last_step()
        return self._waiting if waiting else self.rows

    def restore(self, entries: Iterable[Integers], clock: int, *, waiting: bool = False) -> None:
        """Replace the keys by blocks from `entries_of`. If too many, the eviction rule chooses."""
        index = self._waiting if waiting else self.rows
        self._sighted = []
        index.clear()
        for block in entries:
            if index.size + len(block) > index.capacity:
                if not waiting and self._rule.eviction is None:
                    raise table_full(self._name)
                block = np.concatenate([entries_of(index, clock, index.used()), block])
                criteria = [block[:, KEY], block[:, AGE]]  # lexsort goes by the last one first
                if not waiting and self._rule.eviction == "lfu":
                    criteria.append(-block[:, SIGHTINGS])
                order = np.lexsort(criteria)
                block = block[order[: index.capacity]]
                index.clear()
            slots = index.add(block[:, KEY])
            index.stamps[slots] = clock - block[:, AGE]
            index.counts[slots] = block[:, SIGHTINGS]


def entries_of(index: HashIndex, clock: int, slots: Integers) -> Integers:
    """[slots, 3]: the key, the steps since it was seen, and its sightings."""
    return np.stack([index.keys[slots], clock - index.stamps[slots], index.counts[slots]], 1)


def _add_sightings(index: HashIndex, slots: Integers) -> None:
    distinct, counts = np.unique(slots, return_counts=True)
    index.counts[distinct] = np.minimum(index.counts[distinct] + counts, _MOST_SIGHTINGS)


def table_full(name: str) -> ShardwrightError:
    return ShardwrightError(
        f"dynamic table '{name}' is full. Give it more rows (data.max_table_rows) or an eviction "
        "(data.eviction=lru or lfu): a checkpoint resumes with either."
    )
