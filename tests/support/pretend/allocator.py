"""Keeps the books that CUDA's caching allocator would keep, for one stream. It holds no memory.

Memory is reserved in segments and never given back. A tensor takes the smallest free block that
is large enough, in the pool for its size, and a freed block joins its free neighbours. The sizes
are those of torch's c10/core/AllocatorConfig.h.
"""

import threading
from bisect import bisect_left, insort

MIB = 2**20
_BLOCK_BYTES = 512


def _rounded(size, unit):
    return -(-size // unit) * unit


def _segment_bytes(size):
    if size <= MIB:
        return 2 * MIB
    return 20 * MIB if size < 10 * MIB else _rounded(size, 2 * MIB)


class _Pool:
    """Free blocks. Segments lie a byte apart, so that blocks of two never join."""

    def __init__(self):
        self.by_size = []  # (size, start)
        self.size_at = {}  # by start
        self.start_before = {}  # by end

    def put(self, start, size):
        if start in self.start_before:
            start = self.start_before[start]
            size += self.remove(start)
        if start + size in self.size_at:
            size += self.remove(start + size)
        insort(self.by_size, (size, start))
        self.size_at[start] = size
        self.start_before[start + size] = start

    def remove(self, start):
        size = self.size_at.pop(start)
        del self.start_before[start + size]
        del self.by_size[bisect_left(self.by_size, (size, start))]
        return size


class Allocator:
    """`allocated` and `peak` count the bytes that tensors ask for, in whole units of 512."""

    def __init__(self):
        self._lock = threading.Lock()
        self._freed = []
        self._pools = {True: _Pool(), False: _Pool()}  # by whether it is for small tensors
        self._end = 0
        self._allocated = self.peak = self.reserved = 0

    @property
    def allocated(self):
        with self._lock:
            self._collect()
            return self._allocated

    def reset_peak(self):
        self.peak = self.allocated

    def empty_cache(self):
        """Forget the free blocks, as if each were a whole segment."""
        with self._lock:
            self._collect()
            self.reserved -= sum(sum(pool.size_at.values()) for pool in self._pools.values())
            self._pools = {True: _Pool(), False: _Pool()}

    def allocate(self, nbytes):
        """Returns what `free` takes."""
        size = _rounded(max(nbytes, 1), _BLOCK_BYTES)
        small = size <= MIB
        with self._lock:
            self._collect()
            pool = self._pools[small]
            position = bisect_left(pool.by_size, (size, 0))
            if position < len(pool.by_size):
                _, start = pool.by_size[position]
                block = pool.remove(start)
            else:
                start, block = self._end, _segment_bytes(size)
                self._end += block + 1
                self.reserved += block
            if block - size > (0 if small else MIB):
                pool.put(start + size, block - size)
                block = size
            self._allocated += size
            self.peak = max(self.peak, self._allocated)
        return small, start, block, size

    def free(self, ticket):
        """It takes no lock, since the garbage collector may call it from within `allocate`."""
        self._freed.append(ticket)

    def _collect(self):
        while self._freed:
            small, start, block, size = self._freed.pop()
            self._pools[small].put(start, block)
            self._allocated -= size


allocator = Allocator()
