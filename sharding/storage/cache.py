"""The hot rows of a shard, on its device, in front of a larger and slower store."""

import functools
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding.storage.hash_index import HashIndex, Integers

Records = NDArray[np.uint8]  # [rows, bytes]: a row's weights and optimizer state, side by side

_DIRTY = 1  # a slot's count in the index, if its row has changed since it was read


class Backing(Protocol):
    """Where all rows are kept. It knows nothing of devices, and is called from one thread."""

    def read(self, rows: Integers) -> Records: ...

    def write(self, rows: Integers, records: Records) -> None: ...


@functools.cache
def _io_thread(pid: int) -> ThreadPoolExecutor:
    """One thread does all reads and writes in turn, so a read sees the writes before it.

    It is cached by `pid`, since a forked process does not inherit threads.
    """
    return ThreadPoolExecutor(1, "shardwright-tier")


def record_bytes(matrices: Mapping[str, Tensor]) -> list[int]:
    """Where each matrix's row starts in a record, and the record's length."""
    return [0, *accumulate(m.shape[1] * m.element_size() for m in matrices.values())]


class Cache:
    """`matrices` [slots, width] hold the cached rows. The least recently used are evicted.

    A slot is free, clean, or dirty and so written back on eviction. One that was stamped at
    `pinned_from` or later is pinned: its row has a gradient or is to get one, and is not evicted.
    """

    def __init__(self, name: str, matrices: Mapping[str, Tensor], backing: Backing) -> None:
        self._name = name
        self.matrices = matrices
        self._backing = backing
        spans = pairwise(record_bytes(matrices))
        self._spans = {field: slice(*span) for field, span in zip(matrices, spans, strict=True)}
        self._index = HashIndex(len(matrices["weight"]))
        self._prefetched: tuple[Integers, Future[Records]] | None = None
        self._writes: list[Future[None]] = []
        self.lookups = self.misses = 0  # in training
        self.newest_evicted = -(2**31)

    def prefetch(self, rows: Integers) -> None:
        """Start to read those of `rows` that are not cached, for the next `slots_of`."""
        missing = np.unique(rows[self._index.find(rows) < 0], return_counts=True)[0]
        self._prefetched = missing, _io_thread(os.getpid()).submit(self._backing.read, missing)

    def find(self, rows: Integers) -> Integers:
        return self._index.find(rows)

    def slots_of(self, rows: Integers, clock: int, pinned_from: int, *, learning: bool) -> Integers:
        """Cache `rows` [n], and return their slots [n].

        Rows that are `learning` stay until the clock has moved on.
        """
        index = self._index
        slots = index.find(rows)
        absent = np.flatnonzero(slots < 0)
        hit_slots = np.delete(slots, absent)
        earlier_stamps = index.stamps[hit_slots]
        index.stamps[hit_slots] = clock
        if len(absent):
            missing, inverse = np.unique(rows[absent], return_inverse=True)
            records = self._fetch(missing)
            self._make_room(len(missing), pinned_from)
            new_slots = index.add(missing)
            index.stamps[new_slots] = clock if learning else pinned_from - 1
            slots[absent] = new_slots[inverse]
            slot_tensor = torch.from_numpy(new_slots).to(self.matrices["weight"].device)
            for field, matrix in self.matrices.items():
                matrix.index_copy_(0, slot_tensor, self._field_of(records, field).to(matrix.device))
            if learning:
                self.misses += len(missing)
        if learning:
            index.counts[slots] = _DIRTY
        else:
            index.stamps[hit_slots] = earlier_stamps
        return slots

    def _fetch(self, rows: Integers) -> Records:
        """The records of distinct, ascending `rows`: prefetched if possible, else read now."""
        if self._prefetched is None:
            return self._read(rows)
        prefetched_rows, future = self._prefetched
        self._prefetched = None
        if not len(prefetched_rows):
            return self._read(rows)
        records = future.result()
        self._check_writes()
        if np.array_equal(prefetched_rows, rows):
            return records
        positions = prefetched_rows.searchsorted(rows).clip(max=len(prefetched_rows) - 1)
        records = records[positions]
        unread = prefetched_rows[positions] != rows
        if unread.any():
            records[unread] = self._read(rows[unread])
        return np.asarray(records)

    def _read(self, rows: Integers) -> Records:
        records = _io_thread(os.getpid()).submit(self._backing.read, rows).result()
        self._check_writes()
        return records

    def _check_writes(self) -> None:
        """A write that failed has lost rows, so it fails every later read too."""
        while self._writes and self._writes[0].done():
            self._writes[0].result()
            del self._writes[0]

    def _make_room(self, count: int, pinned_from: int) -> None:
        index = self._index
        shortfall = index.size + count - index.capacity
        if shortfall <= 0:
            return
        victims = index.victims(shortfall, pinned_from)
        if len(victims) < shortfall:
            raise ShardwrightError(
                f"the cache of table '{self._name}' holds {index.capacity:,} rows on a rank, and "
                f"one step needs {index.capacity + shortfall - len(victims):,} or more. Raise its "
                "cache_rows in planner.constraints, or lower train.batch_size. In your own loop, "
                "call zero_grad() before the forward pass, and evaluate under torch.no_grad()."
            )
        dirty = victims[index.counts[victims] == _DIRTY]
        if len(dirty):
            self._write_back(dirty)
        index.remove(victims)

    def _write_back(self, slots: Integers) -> None:
        """Start to write the rows in `slots` to the backing store, in ascending order."""
        index = self._index
        slots = slots[np.argsort(index.keys[slots])]
        self.newest_evicted = max(self.newest_evicted, int(index.stamps[slots].max()))
        slot_tensor = torch.from_numpy(slots).to(self.matrices["weight"].device)
        fields = [
            matrix.index_select(0, slot_tensor).view(torch.uint8)
            for matrix in self.matrices.values()
        ]
        records = torch.cat(fields, 1).cpu().numpy()
        write = _io_thread(os.getpid()).submit(self._backing.write, index.keys[slots], records)
        self._writes.append(write)

    def _field_of(self, records: Records, field: str) -> Tensor:
        """One matrix's values [rows, width], copied out of `records` [rows, bytes]."""
        dtype = self.matrices[field].dtype
        if not len(records):
            return torch.empty(0, self.matrices[field].shape[1], dtype=dtype)
        return torch.from_numpy(records[:, self._spans[field]].copy()).view(dtype)

    def load(self, field: str, rows: Integers) -> Tensor:
        """The present values [rows, width] of any rows, on the CPU. The cache stays as it is."""
        values = self._field_of(self._read(rows), field)
        slots = self._index.find(rows)
        cached = np.flatnonzero(slots >= 0)
        values[cached] = self.matrices[field][slots[cached]].cpu()
        return values

    def store(self, field: str, rows: Integers, values: Tensor) -> None:
        """Set any rows to `values`, broadcast to [rows, width], in the store and where cached."""
        matrix = self.matrices[field]
        records = self._read(rows)
        self._prefetched = None
        values = values.to("cpu", matrix.dtype).expand(len(rows), matrix.shape[1])
        flat = torch.empty(values.shape, dtype=matrix.dtype).copy_(values)
        records[:, self._spans[field]] = flat.view(torch.uint8).numpy()
        _io_thread(os.getpid()).submit(self._backing.write, rows, records).result()
        slots = self._index.find(rows)
        cached = np.flatnonzero(slots >= 0)
        matrix[slots[cached]] = flat[cached].to(matrix.device)


class CachedMatrix:
    """All rows of one of a cache's matrices, to be read and set in parts like a tensor's."""

    def __init__(self, cache: Cache, field: str, height: int) -> None:
        self._cache = cache
        self._field = field
        self.shape = (height, cache.matrices[field].shape[1])
        self.dtype = cache.matrices[field].dtype

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        device = self._cache.matrices[self._field].device
        return self._cache.load(self._field, self._row_array(rows)).to(device)

    def __setitem__(self, rows: Tensor | slice, values: Tensor) -> None:
        self._cache.store(self._field, self._row_array(rows), values)

    def _row_array(self, rows: Tensor | slice) -> Integers:
        if isinstance(rows, slice):
            return np.arange(*rows.indices(self.shape[0]))
        return rows.cpu().numpy()
