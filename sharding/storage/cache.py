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


class Backing(Protocol):
    """Where all rows are kept. It knows nothing of devices, and is called from one thread."""

    def read(self, rows: Integers) -> Records: ...

    def write(self, rows: Integers, records: Records) -> None: ...


@functools.cache
def _mover(process: int) -> ThreadPoolExecutor:
    """One thread does all reads and writes in turn, so a read sees the writes before it."""
    return ThreadPoolExecutor(1, "shardwright-tier")


def record_bytes(matrices: Mapping[str, Tensor]) -> list[int]:
    """Where each matrix's row starts in a record, and the record's length."""
    return [0, *accumulate(m.shape[1] * m.element_size() for m in matrices.values())]


class Cache:
    """`matrices` hold the cached rows, a slot each. The least recently used are written back."""

    def __init__(self, name: str, matrices: Mapping[str, Tensor], backing: Backing) -> None:
        self._name, self.matrices, self._backing = name, matrices, backing
        spans = pairwise(record_bytes(matrices))
        self._spans = {field: slice(*span) for field, span in zip(matrices, spans, strict=True)}
        self._slots = HashIndex(len(matrices["weight"]))  # a count of 1 marks a changed row
        self._ahead: tuple[Integers, Future[Records]] | None = None
        self._writes: list[Future[None]] = []
        self.lookups = self.misses = 0  # in training
        self.newest_evicted = -(2**31)

    def prefetch(self, rows: Integers) -> None:
        """Start to read those that are not here, for the next `slots_of`."""
        missing = np.unique(rows[self._slots.find(rows) < 0], return_counts=True)[0]
        self._ahead = missing, _mover(os.getpid()).submit(self._backing.read, missing)

    def find(self, rows: Integers) -> Integers:
        return self._slots.find(rows)

    def slots_of(self, rows: Integers, clock: int, pinned_from: int, *, learning: bool) -> Integers:
        """Bring the rows here. Those that are `learning` stay until the clock has moved on."""
        index, slots = self._slots, self._slots.find(rows)
        absent = np.flatnonzero(slots < 0)
        present = np.delete(slots, absent)
        earlier = index.stamps[present]
        index.stamps[present] = clock
        if len(absent):
            missing, places = np.unique(rows[absent], return_inverse=True)
            records = self._fetch(missing)
            self._make_room(len(missing), pinned_from)
            new = index.add(missing)
            index.stamps[new], slots[absent] = clock if learning else pinned_from - 1, new[places]
            at = torch.from_numpy(new).to(self.matrices["weight"].device)
            for field, matrix in self.matrices.items():
                matrix.index_copy_(0, at, self._field_of(records, field).to(matrix.device))
            self.misses += len(missing) * learning
        if learning:
            index.counts[slots] = 1
            self.lookups += len(rows)
        else:
            index.stamps[present] = earlier
        return slots

    def _fetch(self, rows: Integers) -> Records:
        """Distinct rows in ascending order, as far as possible from those that were read ahead."""
        ahead, self._ahead = self._ahead, None
        if ahead is None or not len(ahead[0]):
            return self._read(rows)
        read, records = ahead[0], ahead[1].result()
        self._check_writes()
        if np.array_equal(read, rows):
            return records
        places = read.searchsorted(rows).clip(max=len(read) - 1)
        records, others = records[places], read[places] != rows
        if others.any():
            records[others] = self._read(rows[others])
        return np.asarray(records)

    def _read(self, rows: Integers) -> Records:
        records = _mover(os.getpid()).submit(self._backing.read, rows).result()
        self._check_writes()
        return records

    def _check_writes(self) -> None:
        """A write that failed has lost rows, so it fails every later read too."""
        while self._writes and self._writes[0].done():
            self._writes[0].result()
            del self._writes[0]

    def _make_room(self, count: int, pinned_from: int) -> None:
        index = self._slots
        if (lack := index.size + count - index.capacity) <= 0:
            return
        victims = index.victims(lack, pinned_from)
        if len(victims) < lack:
            raise ShardwrightError(
                f"the cache of table '{self._name}' holds {index.capacity:,} rows on a rank, and "
                f"one step needs {index.capacity + lack - len(victims):,} or more. Raise its "
                "cache_rows in planner.constraints, or lower train.batch_size. In your own loop, "
                "call zero_grad() before the forward pass, and evaluate under torch.no_grad()."
            )
        changed = victims[index.counts[victims] == 1]
        if len(changed):
            changed = changed[np.argsort(index.keys[changed])]
            self.newest_evicted = max(self.newest_evicted, int(index.stamps[changed].max()))
            at = torch.from_numpy(changed).to(self.matrices["weight"].device)
            parts = [m.index_select(0, at).view(torch.uint8) for m in self.matrices.values()]
            records = torch.cat(parts, 1).cpu().numpy()
            write = _mover(os.getpid()).submit(self._backing.write, index.keys[changed], records)
            self._writes.append(write)
        index.remove(victims)

    def _field_of(self, records: Records, field: str) -> Tensor:
        dtype = self.matrices[field].dtype
        if not len(records):
            return torch.empty(0, self.matrices[field].shape[1], dtype=dtype)
        return torch.from_numpy(records[:, self._spans[field]].copy()).view(dtype)

    def load(self, field: str, rows: Integers) -> Tensor:
        """The present values of any rows, on the CPU. What is cached stays as it is."""
        values, slots = self._field_of(self._read(rows), field), self._slots.find(rows)
        here = np.flatnonzero(slots >= 0)
        values[here] = self.matrices[field][slots[here]].cpu()
        return values

    def store(self, field: str, rows: Integers, values: Tensor) -> None:
        matrix, records, self._ahead = self.matrices[field], self._read(rows), None
        values = values.to("cpu", matrix.dtype).expand(len(rows), matrix.shape[1])
        flat = torch.empty(values.shape, dtype=matrix.dtype).copy_(values)
        records[:, self._spans[field]] = flat.view(torch.uint8).numpy()
        _mover(os.getpid()).submit(self._backing.write, rows, records).result()
        here = np.flatnonzero((slots := self._slots.find(rows)) >= 0)
        matrix[slots[here]] = flat[here].to(matrix.device)


class CachedMatrix:
    """All rows of one of a cache's matrices, to be read and set in parts like a tensor's."""

    def __init__(self, cache: Cache, field: str, height: int) -> None:
        self._cache, self._field = cache, field
        self.shape, self.dtype = (
            (height, cache.matrices[field].shape[1]),
            cache.matrices[field].dtype,
        )

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        device = self._cache.matrices[self._field].device
        return self._cache.load(self._field, self._listed(rows)).to(device)

    def __setitem__(self, rows: Tensor | slice, values: Tensor) -> None:
        self._cache.store(self._field, self._listed(rows), values)

    def _listed(self, rows: Tensor | slice) -> Integers:
        if isinstance(rows, slice):
            return np.arange(*rows.indices(self.shape[0]))
        return rows.cpu().numpy()
