"""Which key has which row, in one shard of a dynamic table."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import Dynamic
from shardwright.sharding.storage.hash_index import HashIndex, Integers
from shardwright.splitmix import splitmix

_MOST_SIGHTINGS = 2**31 - 1


def places_of(keys: Integers, rows: int) -> Integers:
    """A key belongs to the stripe that holds this row of the table."""
    return (splitmix(keys) % np.uint64(rows)).view(np.int64)


class Found(NamedTuple):
    rows: Integers  # of each key, or -1
    new: Integers  # rows that have just been given out
    evicted: Integers


class KeyIndex:
    """Time is the table's clock, which counts optimizer steps. So the passes of a step are one."""

    def __init__(self, name: str, capacity: int, rule: Dynamic) -> None:
        self._name, self._rule = name, rule
        self.rows = HashIndex(capacity)
        self._waiting = HashIndex(capacity if rule.admit_after > 1 else 1)  # keys not yet admitted
        self._sighted: list[Integers] = []
        self._sighted_at = 0
        self._last_new = np.empty(0, np.int64)
        self.newest_evicted = -(2**31)

    def admit(self, keys: Integers, clock: int, pinned_from: int) -> Found:
        """Note that these keys are seen in training, and give rows to those that are due one."""
        index, rows = self.rows, self.rows.find(keys)
        self._last_new = new = evicted = rows[:0]
        absent = np.flatnonzero(rows < 0)
        index.stamps[np.delete(rows, absent)] = clock
        if len(absent):
            unknown, places = np.unique(keys[absent], return_inverse=True)
            due, sightings = self._due(unknown, keys[absent], clock)
            evicted = self._make_room(len(due), pinned_from)
            given = np.full(len(unknown), -1)
            given[due] = self._last_new = new = index.add(unknown[due])
            index.stamps[new], index.counts[new] = clock, sightings
            rows[absent] = given[places]
        if self._rule.eviction == "lfu":
            _count(index, rows[rows >= 0])
        return Found(rows, new, evicted)

    def _due(self, unknown: Integers, seen: Integers, clock: int) -> tuple[Integers, Integers]:
        """Which `unknown` keys are admitted, and their sightings in earlier steps."""
        if self._rule.admit_after == 1:
            return np.arange(len(unknown)), np.zeros(len(unknown), np.int64)
        if clock != self._sighted_at:
            self._settle()
            self._sighted_at = clock
        slots = self._waiting.find(unknown)
        sightings = np.where(slots < 0, 0, self._waiting.counts[slots])
        due = sightings >= self._rule.admit_after - 1
        self._waiting.remove(slots[due])
        self._sighted.append(seen[~due[unknown.searchsorted(seen)]])
        return np.flatnonzero(due), sightings[due]

    def _settle(self) -> None:
        """Count the last step's sightings. Where too many keys wait, the stalest are forgotten."""
        if not self._sighted:
            return
        waiting, seen, self._sighted = self._waiting, np.concatenate(self._sighted), []
        slots = waiting.find(seen)
        waiting.stamps[slots[slots >= 0]] = self._sighted_at
        unknown = np.unique(seen[slots < 0], return_counts=True)[0]
        if (lack := waiting.size + len(unknown) - waiting.capacity) > 0:
            waiting.remove(waiting.victims(lack, self._sighted_at))
        waiting.stamps[waiting.add(unknown[: waiting.capacity - waiting.size])] = self._sighted_at
        _count(waiting, (slots := waiting.find(seen))[slots >= 0])

    def _make_room(self, count: int, pinned_from: int) -> Integers:
        index = self.rows
        if (lack := index.size + count - index.capacity) <= 0:
            return np.empty(0, np.int64)
        if self._rule.eviction is None:
            raise table_full(self._name)
        victims = index.victims(lack, pinned_from, by_count=self._rule.eviction == "lfu")
        if len(victims) < lack:
            raise ShardwrightError(
                f"dynamic table '{self._name}' has {index.capacity:,} rows on a rank, and one step "
                "brings it more keys than that. Give it more rows (data.max_table_rows)."
            )
        self.newest_evicted = max(self.newest_evicted, int(index.stamps[victims].max()))
        index.remove(victims)
        return victims

    def undo(self) -> None:
        """Take back the rows that the last call gave out, since its lookup has failed."""
        self.rows.remove(self._last_new)
        self._last_new = self._last_new[:0]

    def index(self, clock: int, *, waiting: bool) -> HashIndex:
        """Of the keys that have rows, or of those that wait. The present step does not count."""
        if waiting and clock != self._sighted_at:
            self._settle()
        return self._waiting if waiting else self.rows

    def restore(self, entries: Iterable[Integers], clock: int, *, waiting: bool = False) -> None:
        """Replace the keys by blocks of `entries_of`. Of too many, eviction chooses."""
        index, self._sighted = self._waiting if waiting else self.rows, []
        index.clear()
        for block in entries:
            if index.size + len(block) > index.capacity:
                if not waiting and self._rule.eviction is None:
                    raise table_full(self._name)
                block = np.concatenate([entries_of(index, clock, index.used()), block])
                by_count = not waiting and self._rule.eviction == "lfu"
                order = np.lexsort((block[:, 0], block[:, 1], -block[:, 2] * by_count))
                block = block[order[: index.capacity]]
                index.clear()
            slots = index.add(block[:, 0])
            index.stamps[slots], index.counts[slots] = clock - block[:, 1], block[:, 2]


def entries_of(index: HashIndex, clock: int, slots: Integers) -> Integers:
    """[slots, 3]: the key, the steps since it was seen, and its sightings."""
    return np.stack([index.keys[slots], clock - index.stamps[slots], index.counts[slots]], 1)


def _count(index: HashIndex, slots: Integers) -> None:
    distinct, counts = np.unique(slots, return_counts=True)
    index.counts[distinct] = np.minimum(index.counts[distinct] + counts, _MOST_SIGHTINGS)


def table_full(name: str) -> ShardwrightError:
    return ShardwrightError(
        f"dynamic table '{name}' is full. Give it more rows (data.max_table_rows) or an eviction "
        "(data.eviction=lru or lfu): a checkpoint resumes with either."
    )
