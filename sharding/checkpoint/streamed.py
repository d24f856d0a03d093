"""Saving and loading tables that are no plain rectangles in memory: on disk, or dynamic.

A table on disk is stored like any other, a block at a time. A dynamic table is stored as the rows
that are in use, rank after rank. Its tensors name, under "keys", one more that has their keys.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.checkpoint.chunk_files import read_chunks
from shardwright.sharding.checkpoint.pieces import BLOCK_VALUES, LazyChunk, Part, Pieces
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.storage.hash_index import HashIndex, Integers
from shardwright.sharding.storage.key_index import entries_of, places_of, table_full
from shardwright.sharding.tables.init import Distribution
from shardwright.sharding.tables.table import Matrix, Shard, Table
from shardwright.sharding.weights.tensor import ShardedTensor


def is_streamed(tensor: Tensor) -> TypeGuard[ShardedTensor]:
    return isinstance(tensor, ShardedTensor) and tensor.table.remapped and tensor.live


def dynamic_pieces(
    tensors: Mapping[str, Tensor], comm: Communicator
) -> tuple[dict[str, Pieces], dict[str, dict[str, Any]]]:
    """What to write of the dynamic tables among `tensors`, and notes on each tensor. Collective."""
    readers: dict[Table, dict[str, ShardedTensor]] = {}
    for path, tensor in tensors.items():
        if isinstance(tensor, ShardedTensor) and tensor.table.dynamic:
            readers.setdefault(tensor.table, {})[path] = tensor
    pieces: dict[str, Pieces] = {}
    notes: dict[str, dict[str, Any]] = {}
    for table, own in readers.items():
        home = f"/keys/{next(iter(own))}"
        key_indexes = {s: s.key_index for s in table.shards.values() if s.key_index}
        for path, waiting in ((f"{home}/waiting", True), (home, False)):
            indexes = {s: d.index(table.clock, waiting=waiting) for s, d in key_indexes.items()}
            used = {shard: index.used().astype(np.int32) for shard, index in indexes.items()}
            sizes = comm.all_gather_json(sum(map(len, used.values())))
            place = sum(sizes[: comm.rank]), sum(sizes)
            sources = [
                (partial(_entries, indexes[s], table.clock), rows) for s, rows in used.items()
            ]
            pieces[path] = _pieces(sources, *place, 3, torch.int64)
        notes[home] = {"initial": [list(table.initial[0]), table.initial[1]]}
        for path, tensor in own.items():
            sources = [(partial(_rows, s.matrix(tensor.field)), rows) for s, rows in used.items()]
            pieces[path] = _pieces(sources, *place, tensor.shape[1], tensor.dtype)
            notes[path] = {"keys": home}
    return pieces, notes


def _entries(index: HashIndex, clock: int, slots: Any) -> Tensor:
    return torch.from_numpy(entries_of(index, clock, slots))


def _rows(matrix: Matrix, rows: Any) -> Tensor:
    return matrix[torch.from_numpy(rows).long()]


def _pieces(sources: Sequence[Any], top: int, total: int, width: int, dtype: torch.dtype) -> Pieces:
    """Rows from `top` on, of `total`. A source is a function of rows, and the rows to ask for."""
    parts: list[Part] = []
    for fetch, rows in sources:
        for block in row_blocks(len(rows), max(width, 8), BLOCK_VALUES):
            shape = torch.Size([block.stop - block.start, width])
            parts.append(((top + block.start, 0), LazyChunk(shape, partial(fetch, rows[block]))))
        top += len(rows)
    return Pieces(torch.empty(total, width, dtype=dtype, device="meta"), parts)


def load_streamed(folder: Path, stored: dict[str, Any], path: str, tensor: ShardedTensor) -> None:
    entry, table = stored[path], tensor.table
    if table.dynamic:
        _load_dynamic(folder, stored, path, tensor)
        return
    for place, shard in table.shards.items():
        matrix = shard.matrix(tensor.field)
        for (top, left), values in read_chunks(folder, path, entry, place.rows):
            start, stop = max(top, place.rows[0]), min(top + len(values), place.rows[1])
            rows = slice(start - place.rows[0], stop - place.rows[0])
            own = values[start - top : stop - top]
            if own.shape[1] < matrix.shape[1]:  # it was split by columns
                (whole := matrix[rows])[:, left : left + own.shape[1]] = own
                own = whole
            matrix[rows] = own


def _load_dynamic(folder: Path, stored: dict[str, Any], path: str, tensor: ShardedTensor) -> None:
    """The weights bring their keys. Optimizer state goes to the rows that its keys have."""
    table, home = tensor.table, stored[path]["keys"]
    assert table.dynamic is not None
    if stored[home]["shape"][0] > table.rows and table.dynamic.eviction is None:
        raise table_full(table.name)
    if tensor.field == "weight":
        distribution, seed = stored[home]["initial"]
        table.initial = Distribution(*distribution), seed
    for shard in table.shards.values():
        assert shard.key_index is not None
        if tensor.field == "weight":
            waiting, admitted = (
                (block[_owned(block, shard)] for block in _entry_blocks(folder, stored, key))
                for key in (f"{home}/waiting", home)
            )
            shard.key_index.restore(waiting, table.clock, waiting=True)
            shard.restore_keys(admitted)
        blocks, entries = _entry_blocks(folder, stored, home), np.empty((0, 3), np.int64)
        for _, values in read_chunks(folder, path, stored[path]):
            while len(entries) < len(values):
                entries = np.concatenate([entries, next(blocks)])
            own = _owned(entries[: len(values)], shard)
            rows, entries = shard.key_index.rows.find(entries[own, 0]), entries[len(values) :]
            if (rows < 0).any() and shard.key_index.rows.size < shard.key_index.rows.capacity:
                raise ShardwrightError(
                    f"'{path}' is of keys that dynamic table '{table.name}' lacks: load the model "
                    "with its optimizer, or before it"
                )
            part = values[own[rows >= 0]].to(table.comm.device)
            shard.matrix(tensor.field)[torch.from_numpy(rows[rows >= 0])] = part


def _entry_blocks(folder: Path, stored: dict[str, Any], path: str) -> Iterator[Integers]:
    return (values.numpy() for _, values in read_chunks(folder, path, stored[path]))


def _owned(entries: Integers, shard: Shard) -> Integers:
    places = places_of(entries[:, 0], shard.table.rows)
    return np.flatnonzero((shard.place.rows[0] <= places) & (places < shard.place.rows[1]))
