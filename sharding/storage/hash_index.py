"""A fixed number of slots, found by 64-bit key. Every operation takes whole arrays of keys."""

import numpy as np
from numpy.typing import NDArray

from shardwright.splitmix import splitmix

Integers = NDArray[np.int64]

_END = -1  # in `_heads` and `_next`: the chain ends here
_FREE = -2  # in `_next`: the slot is in no chain
_EVICTED_AT_ONCE = 64  # one slot in this many


class HashIndex:
    """A hash table whose chains run through arrays. A slot takes the planner's `SLOT_BYTES`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        # Unlike `np.zeros`, `np.full` writes every page, so the memory is ours from the start.
        self.keys = np.full(capacity, 0, np.int64)
        self.stamps = np.full(capacity, 0, np.int32)  # when each was last used
        self.counts = np.full(capacity, 0, np.int32)  # for the owner's use
        self._heads = np.full(2 * capacity, _END, np.int32)
        self._next = np.full(capacity, _FREE, np.int32)
        self._free = np.arange(capacity, dtype=np.int32)  # the free slots, from index `size` on

    def clear(self) -> None:
        self._heads[:] = _END
        self._next[:] = _FREE
        self.size = 0
        self._free[:] = np.arange(self.capacity, dtype=np.int32)

    def used(self) -> Integers:
        return np.flatnonzero(self._next != _FREE)

    def find(self, keys: Integers) -> Integers:
        """The slot of each of `keys` [n], or -1 where it has none: [n]."""
        slots = self._heads.take(self._chains(keys)).astype(np.int64)
        pending = np.flatnonzero((self.keys.take(slots) != keys) & (slots != _END))
        while len(pending):
            onward = self._next.take(slots[pending])
            slots[pending] = onward
            pending = pending[(self.keys.take(onward) != keys[pending]) & (onward != _END)]
        return slots

    def add(self, keys: Integers) -> Integers:
        """Slots for distinct keys that have none. There must be room."""
        assert self.size + len(keys) <= self.capacity
        slots = self._free[self.size : self.size + len(keys)].astype(np.int64)
        self.size += len(keys)
        self.keys[slots] = keys
        self.counts[slots] = 0
        self._link(slots, self._chains(keys))
        return slots

    def remove(self, slots: Integers) -> None:
        """Free distinct slots. Their chains are taken apart, and the rest of each linked anew."""
        chains = np.sort(self._chains(self.keys[slots]))
        chains = chains[np.diff(chains, prepend=-1) != 0]
        links = [self._heads[chains]]
        while len(links[-1]):
            onward = self._next[links[-1]]
            links.append(onward[onward != _END])
        self._heads[chains] = _END
        self._next[slots] = _FREE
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
        candidates = (self.stamps < before) & (self._next != _FREE)
        remaining = max(needed, self.capacity // _EVICTED_AT_ONCE)
        chosen = []
        criteria: list[NDArray[np.integer]] = [self.stamps, self.keys]
        if by_count:
            criteria.insert(0, self.counts)
        # Each criterion chooses the slots below its cutoff, and leaves the ties to the next.
        for scores in criteria:
            candidate_scores = scores[candidates]
            if len(candidate_scores) <= remaining:
                break
            candidate_scores.partition(remaining - 1)
            cutoff = candidate_scores[remaining - 1]
            chosen.append(np.flatnonzero(candidates & (scores < cutoff)))
            candidates &= scores == cutoff
            remaining -= len(chosen[-1])
        return np.concatenate([*chosen, np.flatnonzero(candidates)])

    def _chains(self, keys: Integers) -> Integers:
        """The chain that each of `keys` [n] hashes to: [n]."""
        bits = splitmix(keys) >> np.uint64(32)
        bits *= np.uint64(len(self._heads))
        bits >>= np.uint64(32)
        return bits.view(np.int64)

    def _link(self, slots: Integers, chains: Integers) -> None:
        while len(slots):  # of several for one chain, one becomes its head and the rest try again
            self._next[slots] = self._heads[chains]
            self._heads[chains] = slots
            lost = self._heads[chains] != slots
            slots = slots[lost]
            chains = chains[lost]
