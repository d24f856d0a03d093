"""Saving dynamic tables, a chunk at a time.

Such a table is stored as the rows that are in use. Its tensors name, under "keys", one more that
has their keys, and all are cut into chunks at the same rows. A key belongs to the stripe of the
place that it hashes to (`places_of`). Chunks ascend in that place, and each chunk of keys gives its
range of "places", so a shard reads only the chunks that have its keys. Format 1 has no such order.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.checkpoint.local_parts import LazyChunk, LocalParts, Part
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.storage.hash_index import HashIndex
from shardwright.sharding.storage.key_index import (
    ENTRY_WIDTH,
    entries_of,
    places_of,
)
from shardwright.sharding.tables.table import Matrix, Shard, Table
from shardwright.sharding.weights.stock_checkpoint import BLOCK_VALUES
from shardwright.sharding.weights.tensor import ShardedTensor

# A shard also reads the rest of the chunks at its two ends, so small tables get small chunks.
_CHUNKS_PER_TABLE = 64
_FEWEST_CHUNK_ROWS = 256

_Slots = NDArray[np.int32]


def dynamic_parts(tensors: Mapping[str, Tensor], comm: Communicator) -> dict[str, LocalParts]:
    """What to write of the dynamic tables among `tensors`, and of their keys. Collective."""
    tensors_by_table: dict[Table, dict[str, ShardedTensor]] = {}
    for path, tensor in tensors.items():
        if isinstance(tensor, ShardedTensor) and tensor.table.dynamic:
            tensors_by_table.setdefault(tensor.table, {})[path] = tensor
    local_parts: dict[str, LocalParts] = {}
    for table, table_tensors in tensors_by_table.items():
        keys_path = f"/keys/{next(iter(table_tensors))}"
        local_parts[f"{keys_path}/waiting"] = _UsedSlots(table, comm, waiting=True).keys()
        admitted = _UsedSlots(table, comm, waiting=False)
        distribution, seed = table.initial
        local_parts[keys_path] = admitted.keys(initial=[list(distribution), seed])
        for path, tensor in table_tensors.items():
            local_parts[path] = admitted.rows(tensor, keys_path)
    return local_parts


class _SlotChunk(NamedTuple):
    slots: _Slots  # ascending, so that rows on disk are read in one direction
    places: list[int]  # its keys' lowest place, and one more than their highest


class _UsedSlots:
    """This rank's slots of a table's admitted or `waiting` keys. Making one is collective."""

    def __init__(self, table: Table, comm: Communicator, *, waiting: bool) -> None:
        self._table = table
        self._first_rank = comm.rank == 0
        self._indexes = {
            shard: shard.key_index.index(table.clock, waiting=waiting)
            for shard in table.local_shards
            if shard.key_index and table.counted_here
        }
        own_counts = {shard.place.rows: index.size for shard, index in self._indexes.items()}
        stripes = [stripe[0].rows for stripe in table.stripes]
        counts = comm.all_gather_ints([own_counts.get(rows, 0) for rows in stripes]).sum(0).tolist()
        self._tops = dict(zip(stripes, accumulate(counts, initial=0), strict=False))
        self._total_rows = sum(counts)
        height = max(self._total_rows // _CHUNKS_PER_TABLE, _FEWEST_CHUNK_ROWS)
        height = min(height, max(1, BLOCK_VALUES // max(table.dim, 8)))
        self._chunks = {
            shard: _chunks_by_place(index, shard, height)
            for shard, index in self._indexes.items()
            if index.size
        }

    def keys(self, **metadata: Any) -> LocalParts:
        """This rank's parts of the entries of all ranks' keys, [keys, ENTRY_WIDTH]."""

        def lazy(shard: Shard, chunk: _SlotChunk) -> LazyChunk:
            fetch = partial(_entries, self._indexes[shard], self._table.clock, chunk.slots)
            return LazyChunk(fetch, {"places": chunk.places})

        return self._parts(
            lazy, ENTRY_WIDTH, torch.int64, metadata | {"capacity": self._table.rows}
        )

    def rows(self, tensor: ShardedTensor, keys_path: str) -> LocalParts:
        """This rank's parts of the rows that all ranks' keys have in `tensor`, [keys, width]."""

        def lazy(shard: Shard, chunk: _SlotChunk) -> LazyChunk:
            return LazyChunk(partial(_rows, shard.matrix(tensor.field), chunk.slots))

        return self._parts(lazy, tensor.shape[1], tensor.dtype, {"keys": keys_path})

    def _parts(
        self,
        lazy: Callable[[Shard, _SlotChunk], LazyChunk],
        width: int,
        dtype: torch.dtype,
        metadata: dict[str, Any],
    ) -> LocalParts:
        parts = [
            Part(
                start=(self._tops[shard.place.rows], 0),
                shape=(self._indexes[shard].size, width),
                chunks=[lazy(shard, chunk) for chunk in chunks],
            )
            for shard, chunks in self._chunks.items()
        ]
        if not self._total_rows and self._first_rank:  # so that a file names the empty tensor
            parts.append(Part(start=(0, 0), shape=(0, width), chunks=[]))
        return LocalParts((self._total_rows, width), dtype, parts, metadata)


def _chunks_by_place(index: HashIndex, shard: Shard, height: int) -> list[_SlotChunk]:
    """The used slots, in chunks of `height` that ascend in the places of their keys."""
    first_place = shard.place.rows[0]
    # Each slot gets its place in the shard as its upper half, so one sort in place orders them.
    packed = index.used()
    for block in row_blocks(len(packed), 1, 2**16):
        places = places_of(index.keys[packed[block]], shard.table.rows)
        packed[block] |= (places - first_place) << 32
    packed.sort()
    chunks = []
    for block in row_blocks(len(packed), 1, height):
        lowest, highest = (first_place + (packed[[block.start, block.stop - 1]] >> 32)).tolist()
        slots = np.sort((packed[block] & 0xFFFFFFFF).astype(np.int32))
        chunks.append(_SlotChunk(slots, [lowest, highest + 1]))
    return chunks


def _entries(index: HashIndex, clock: int, slots: Any) -> Tensor:
    return torch.from_numpy(entries_of(index, clock, slots))


def _rows(matrix: Matrix, rows: Any) -> Tensor:
    return matrix[torch.from_numpy(rows).long()]
