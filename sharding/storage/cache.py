"""The hot rows of a shard, on its device, in front of a larger and slower store."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.storage.backing import Backing, BackingQueue
from shardwright.sharding.storage.hash_index import HashIndex, Integers
from shardwright.sharding.transfer import upload

_DIRTY = 1  # a slot's count in the index, if its row has changed since it was read
_BLOCK_BYTES = 2**22
_CPU = torch.device("cpu")


class Cache:
    """`matrices` [slots, width] hold the cached rows. The least recently used are evicted.

    A slot is free, clean, or dirty and so written back on eviction. One that was stamped at
    `pinned_from` or later is pinned: its row has a gradient or is to get one, and is not evicted.

    The index is on the host, so a lookup never waits for the device. Its ops on `matrices` all go
    to the current stream, which keeps a slot's write-back ahead of its refill.
    """

    def __init__(self, name: str, matrices: Mapping[str, Tensor], backing: Backing) -> None:
        self._name = name
        self.matrices = matrices
        self._device = matrices["weight"].device
        row_bytes = [matrix.shape[1] * matrix.element_size() for matrix in matrices.values()]
        self._record_bytes = sum(row_bytes)
        self._queue = BackingQueue(backing, self._record_bytes, self._device)
        spans = pairwise([0, *accumulate(row_bytes)])
        self._spans = {field: slice(*span) for field, span in zip(matrices, spans, strict=True)}
        self._index = HashIndex(len(matrices["weight"]))
        self._prefetched: tuple[Integers, Callable[[], Tensor]] | None = None
        self.lookups = self.misses = 0  # in training
        self.newest_evicted = -(2**31)

    def prefetch(self, rows: Integers) -> None:
        """Start to read those of `rows` that are not cached, for the next `slots_of`."""
        # Asked for counts, NumPy sorts, which is many times as fast as its hashing.
        missing = np.unique(rows[self._index.find(rows) < 0], return_counts=True)[0]
        self._prefetched = missing, self._queue.start_read(missing)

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
            self._fill(new_slots, records)
            if learning:
                self.misses += len(missing)
        if learning:
            index.counts[slots] = _DIRTY
        else:
            index.stamps[hit_slots] = earlier_stamps
        return slots

    def _fetch(self, rows: Integers) -> Tensor:
        """The records of distinct, ascending `rows`: prefetched if possible, else read now."""
        prefetched, self._prefetched = self._prefetched, None
        if prefetched is None or not len(prefetched[0]):
            return self._queue.read(rows)
        prefetched_rows, finish_read = prefetched
        prefetched_records = finish_read()
        if np.array_equal(prefetched_rows, rows):
            return prefetched_records
        positions = prefetched_rows.searchsorted(rows).clip(max=len(prefetched_rows) - 1)
        records = self._queue.new_records(len(rows))
        prefetched_records.numpy().take(positions, 0, out=records.numpy(), mode="clip")
        unread = prefetched_rows[positions] != rows
        if unread.any():
            records.numpy()[unread] = self._queue.read(rows[unread]).numpy()
        return records

    def _fill(self, slots: Integers, records: Tensor) -> None:
        """Put the host's `records` [n, bytes] into `slots` [n]."""
        slot_tensor = upload(slots, self._device)
        records = upload(records, self._device)
        for field, matrix in self.matrices.items():
            values = matrix.new_empty(len(slots), matrix.shape[1])
            values.view(torch.uint8).copy_(records[:, self._spans[field]])
            matrix.index_copy_(0, slot_tensor, values)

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
        slot_tensor = upload(slots, self._device)
        fields = [
            matrix.index_select(0, slot_tensor).view(torch.uint8)
            for matrix in self.matrices.values()
        ]
        self._queue.start_write(index.keys[slots], torch.cat(fields, 1))

    def _blocks(self, count: int) -> Iterator[slice]:
        """Even a narrow field is read in whole records, so their bytes bound a block of rows."""
        return row_blocks(count, self._record_bytes, _BLOCK_BYTES)

    def _cached(self, rows: Integers) -> tuple[Integers, Integers]:
        """The positions among `rows` of those that are cached, and their slots."""
        slots = self._index.find(rows)
        positions = np.flatnonzero(slots >= 0)
        return positions, slots[positions]

    def load(self, field: str, rows: Integers, device: torch.device) -> Tensor:
        """The present values [rows, width] of any rows, on the CPU or on the cache's `device`.

        The cache stays as it is.
        """
        matrix = self.matrices[field]
        values = torch.empty(len(rows), matrix.shape[1], dtype=matrix.dtype, device="cpu")
        for block in self._blocks(len(rows)):
            values[block].view(torch.uint8).copy_(
                self._queue.read(rows[block])[:, self._spans[field]]
            )
        values = upload(values, device)
        positions, slots = self._cached(rows)
        if len(slots):
            cached = matrix.index_select(0, upload(slots, self._device))
            values.index_copy_(0, upload(positions, device), cached.to(device))
        return values

    def store(self, field: str, rows: Integers, values: Tensor) -> None:
        """Set any rows to `values`, broadcast to [rows, width], in the store and where cached."""
        matrix = self.matrices[field]
        self._prefetched = None
        shape = (len(rows), matrix.shape[1])
        flat = torch.empty(shape, dtype=matrix.dtype, device="cpu").copy_(values.cpu())
        for block in self._blocks(len(rows)):
            records = self._queue.read(rows[block])
            records[:, self._spans[field]] = flat[block].view(torch.uint8)
            self._queue.write(rows[block], records)
        positions, slots = self._cached(rows)
        if len(slots):
            cached = upload(flat[positions], self._device)
            matrix.index_copy_(0, upload(slots, self._device), cached)


class CachedMatrix:
    """All rows of one of a cache's matrices, to be read and set in parts like a CPU tensor's."""

    def __init__(self, cache: Cache, field: str, height: int) -> None:
        self._cache = cache
        self._field = field
        self.shape = (height, cache.matrices[field].shape[1])
        self.dtype = cache.matrices[field].dtype

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self[:]

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        return self._cache.load(self._field, self._row_array(rows), _CPU)

    def __setitem__(self, rows: Tensor | slice, values: Tensor) -> None:
        self._cache.store(self._field, self._row_array(rows), values)

    def _row_array(self, rows: Tensor | slice) -> Integers:
        if isinstance(rows, slice):
            return np.arange(*rows.indices(self.shape[0]))
        return rows.cpu().numpy()
