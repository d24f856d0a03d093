"""Saving and loading tables that are no plain rectangles in memory: cached, or dynamic.

A cached table is stored like any other, a block at a time. A dynamic table is stored as the rows
that are in use, rank after rank. Its tensors name, under "keys", one more that has their keys.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.checkpoint.chunk_files import read_chunks
from shardwright.sharding.checkpoint.local_chunks import (
    BLOCK_VALUES,
    LazyChunk,
    LocalChunks,
    PlacedChunk,
)
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.storage.hash_index import HashIndex, Integers
from shardwright.sharding.storage.key_index import (
    ENTRY_WIDTH,
    KEY,
    entries_of,
    places_of,
    table_full,
)
from shardwright.sharding.tables.init import Distribution
from shardwright.sharding.tables.table import Matrix, Shard, Table
from shardwright.sharding.weights.tensor import ShardedTensor

_RowSource = tuple[Callable[[Any], Tensor], Any]  # a function of rows, and the rows to ask it for


def is_streamed(tensor: Tensor) -> TypeGuard[ShardedTensor]:
    return isinstance(tensor, ShardedTensor) and tensor.table.remapped and tensor.live


def dynamic_chunks(
    tensors: Mapping[str, Tensor], comm: Communicator
) -> tuple[dict[str, LocalChunks], dict[str, dict[str, Any]]]:
    """What to write of the dynamic tables among `tensors`, and their metadata. Collective."""
    tensors_by_table: dict[Table, dict[str, ShardedTensor]] = {}
    for path, tensor in tensors.items():
        if isinstance(tensor, ShardedTensor) and tensor.table.dynamic:
            tensors_by_table.setdefault(tensor.table, {})[path] = tensor
    local_chunks: dict[str, LocalChunks] = {}
    metadata: dict[str, dict[str, Any]] = {}
    for table, table_tensors in tensors_by_table.items():
        keys_path = f"/keys/{next(iter(table_tensors))}"
        local_chunks[f"{keys_path}/waiting"] = _UsedSlots(table, comm, waiting=True).key_chunks()
        admitted = _UsedSlots(table, comm, waiting=False)
        local_chunks[keys_path] = admitted.key_chunks()
        distribution, seed = table.initial
        metadata[keys_path] = {"initial": [list(distribution), seed]}
        for path, tensor in table_tensors.items():
            local_chunks[path] = admitted.row_chunks(tensor)
            metadata[path] = {"keys": keys_path}
    return local_chunks, metadata


class _UsedSlots:
    """This rank's slots of a table's admitted or `waiting` keys. Making one is collective."""

    def __init__(self, table: Table, comm: Communicator, *, waiting: bool) -> None:
        self._clock = table.clock
        self._indexes = {
            shard: shard.key_index.index(table.clock, waiting=waiting)
            for shard in table.shards.values()
            if shard.key_index
        }
        self._slots = {
            shard: index.used().astype(np.int32) for shard, index in self._indexes.items()
        }
        counts = comm.all_gather_json(sum(len(slots) for slots in self._slots.values()))
        self._first_row = sum(counts[: comm.rank])
        self._total_rows = sum(counts)

    def key_chunks(self) -> LocalChunks:
        """This rank's chunks of the entries of all ranks' keys, [keys, ENTRY_WIDTH]."""
        sources = [
            (partial(_entries, self._indexes[shard], self._clock), slots)
            for shard, slots in self._slots.items()
        ]
        return self._chunks(sources, ENTRY_WIDTH, torch.int64)

    def row_chunks(self, tensor: ShardedTensor) -> LocalChunks:
        """This rank's chunks of the rows that all ranks' keys have in `tensor`, [keys, width]."""
        sources = [
            (partial(_rows, shard.matrix(tensor.field)), slots)
            for shard, slots in self._slots.items()
        ]
        return self._chunks(sources, tensor.shape[1], tensor.dtype)

    def _chunks(self, sources: Sequence[_RowSource], width: int, dtype: torch.dtype) -> LocalChunks:
        chunks: list[PlacedChunk] = []
        top = self._first_row
        for fetch, rows in sources:
            for block in row_blocks(len(rows), max(width, 8), BLOCK_VALUES):
                shape = torch.Size([block.stop - block.start, width])
                chunk = LazyChunk(shape, partial(fetch, rows[block]))
                chunks.append(((top + block.start, 0), chunk))
            top += len(rows)
        return LocalChunks(torch.empty(self._total_rows, width, dtype=dtype, device="meta"), chunks)


def _entries(index: HashIndex, clock: int, slots: Any) -> Tensor:
    return torch.from_numpy(entries_of(index, clock, slots))


def _rows(matrix: Matrix, rows: Any) -> Tensor:
    return matrix[torch.from_numpy(rows).long()]


def load_streamed(folder: Path, stored: dict[str, Any], path: str, tensor: ShardedTensor) -> None:
    """Fill this rank's shards of `tensor` from the one stored under `path`, a chunk at a time."""
    entry = stored[path]
    if tensor.table.dynamic:
        _load_dynamic(folder, stored, path, tensor)
        return
    for shard_plan, shard in tensor.table.shards.items():
        matrix = shard.matrix(tensor.field)
        shard_start, shard_stop = shard_plan.rows
        for (top, left), values in read_chunks(folder, path, entry, shard_plan.rows):
            start = max(top, shard_start)
            stop = min(top + len(values), shard_stop)
            local_rows = slice(start - shard_start, stop - shard_start)
            overlap = values[start - top : stop - top]
            if overlap.shape[1] < matrix.shape[1]:  # the table was saved split by columns
                whole_rows = matrix[local_rows]
                whole_rows[:, left : left + overlap.shape[1]] = overlap
                matrix[local_rows] = whole_rows
            else:
                matrix[local_rows] = overlap


def _load_dynamic(folder: Path, stored: dict[str, Any], path: str, tensor: ShardedTensor) -> None:
    """The weights bring their keys. Optimizer state goes to the rows that its keys have."""
    table = tensor.table
    keys_path = stored[path]["keys"]
    assert table.dynamic is not None
    if stored[keys_path]["shape"][0] > table.rows and table.dynamic.eviction is None:
        raise table_full(table.name)
    if tensor.field == "weight":
        distribution, seed = stored[keys_path]["initial"]
        table.initial = Distribution(*distribution), seed
    for shard in table.shards.values():
        if tensor.field == "weight":
            _load_keys(folder, stored, keys_path, shard)
        _load_keyed_rows(folder, stored, path, shard, tensor.field)


def _load_keys(folder: Path, stored: dict[str, Any], keys_path: str, shard: Shard) -> None:
    """Replace the shard's waiting and admitted keys by the stored ones that belong to it."""

    def local_entries(path: str) -> Iterator[Integers]:
        return (block[_owned(block, shard)] for block in _entry_blocks(folder, stored, path))

    assert shard.key_index is not None
    shard.key_index.restore(local_entries(f"{keys_path}/waiting"), shard.table.clock, waiting=True)
    shard.restore_keys(local_entries(keys_path))


def _load_keyed_rows(
    folder: Path, stored: dict[str, Any], path: str, shard: Shard, field: str
) -> None:
    """Copy each stored row to the row that its key has in the shard's matrix `field`."""
    assert shard.key_index is not None
    index = shard.key_index.rows
    # Keys and values are stored in the same order, but in chunks of different heights.
    entry_blocks = _entry_blocks(folder, stored, stored[path]["keys"])
    entries = np.empty((0, ENTRY_WIDTH), np.int64)
    for _, values in read_chunks(folder, path, stored[path]):
        while len(entries) < len(values):
            entries = np.concatenate([entries, next(entry_blocks)])
        positions = _owned(entries[: len(values)], shard)
        rows = index.find(entries[positions, KEY])
        entries = entries[len(values) :]
        if (rows < 0).any() and index.size < index.capacity:
            raise ShardwrightError(
                f"'{path}' is of keys that dynamic table '{shard.table.name}' lacks: load the "
                "model with its optimizer, or before it"
            )
        has_row = rows >= 0
        local_values = values[positions[has_row]].to(shard.matrix_device)
        shard.matrix(field)[torch.from_numpy(rows[has_row])] = local_values


def _entry_blocks(folder: Path, stored: dict[str, Any], path: str) -> Iterator[Integers]:
    return (values.numpy() for _, values in read_chunks(folder, path, stored[path]))


def _owned(entries: Integers, shard: Shard) -> Integers:
    """The positions in `entries` [keys, ENTRY_WIDTH] of the keys that belong to `shard`."""
    hashed_rows = places_of(entries[:, KEY], shard.table.rows)
    start, stop = shard.place.rows
    return np.flatnonzero((start <= hashed_rows) & (hashed_rows < stop))
