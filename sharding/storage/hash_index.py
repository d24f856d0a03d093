"""A fixed number of slots, found by 64-bit key. Every operation takes whole arrays of keys."""

import numpy as np
from numpy.typing import NDArray

from shardwright.splitmix import splitmix

Integers = NDArray[np.int64]

_END, _FREE = -1, -2
_EVICTED_AT_ONCE = 64  # one slot in this many


class HashIndex:
    """A hash table whose chains run through arrays. A slot takes the planner's `SLOT_BYTES`."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self.keys = np.full(capacity, 0, np.int64)
        self.stamps = np.full(capacity, 0, np.int32)  # when each was last used
        self.counts = np.full(capacity, 0, np.int32)  # for the owner's use
        self._heads = np.full(2 * capacity, _END, np.int32)
        self._next = np.full(capacity, _FREE, np.int32)
        self._free = np.arange(capacity, dtype=np.int32)  # from `size` on

    def clear(self) -> None:
        self._heads[:], self._next[:], self.size = _END, _FREE, 0
        self._free[:] = np.arange(self.capacity, dtype=np.int32)

    def used(self) -> Integers:
        return np.flatnonzero(self._next != _FREE)

    def find(self, keys: Integers) -> Integers:
        """Each key's slot, or -1."""
        slots = self._heads.take(self._chains(keys)).astype(np.int64)
        pending = np.flatnonzero((self.keys.take(slots) != keys) & (slots != _END))
        while len(pending):
            slots[pending] = onward = self._next.take(slots[pending])
            pending = pending[(self.keys.take(onward) != keys[pending]) & (onward != _END)]
        return slots

    def add(self, keys: Integers) -> Integers:
        """Slots for distinct keys that have none. There must be room."""
        assert self.size + len(keys) <= self.capacity
        slots = self._free[self.size : self.size + len(keys)].astype(np.int64)
        self.size += len(keys)
        self.keys[slots], self.counts[slots] = keys, 0
        self._link(slots, self._chains(keys))
        return slots

    def remove(self, slots: Integers) -> None:
        """Free distinct slots. Their chains are taken apart, and the rest of each linked anew."""
        chains = np.sort(self._chains(self.keys[slots]))
        chains = chains[np.diff(chains, prepend=-1) != 0]
        links = [self._heads[chains]]
        while len(links[-1]):
            links.append((onward := self._next[links[-1]])[onward != _END])
        self._heads[chains], self._next[slots] = _END, _FREE
        members = np.concatenate(links)
        staying = members[self._next[members] != _FREE].astype(np.int64)
        self._link(staying, self._chains(self.keys[staying]))
        self.size -= len(slots)
        self._free[self.size : self.size + len(slots)] = slots

    def victims(self, needed: int, before: int, *, by_count: bool = False) -> Integers:
        """The least recently or least often used of the slots stamped `before` a time.

        Finding them takes a pass over all slots, so more than `needed` are given. There are fewer
        only if no more are that old. Ties go by key, so the choice depends on no slot's number.
        """
        open_ = (self.stamps < before) & (self._next != _FREE)
        wanted = max(needed, self.capacity // _EVICTED_AT_ONCE)
        chosen = []
        criteria: list[NDArray[np.integer]] = [self.counts, self.stamps, self.keys]
        for scores in criteria[not by_count :]:
            if len(own := scores[open_]) <= wanted:
                break
            own.partition(wanted - 1)
            chosen.append(np.flatnonzero(open_ & (scores < own[wanted - 1])))
            open_ &= scores == own[wanted - 1]
            wanted -= len(chosen[-1])
        return np.concatenate([*chosen, np.flatnonzero(open_)])

    def _chains(self, keys: Integers) -> Integers:
        bits = splitmix(keys) >> np.uint64(32)
        bits *= np.uint64(len(self._heads))
        bits >>= np.uint64(32)
        return bits.view(np.int64)

    def _link(self, slots: Integers, chains: Integers) -> None:
        while len(slots):  # of several for one chain, one becomes its head and the rest try again
            self._next[slots] = self._heads[chains]
            self._heads[chains] = slots
            lost = self._heads[chains] != slots
            slots, chains = slots[lost], chains[lost]
