"""Saving and loading tables that are no plain rectangles in memory: on disk, or dynamic.

A table on disk is stored like any other, a block at a time. A dynamic table is stored as the rows
that are in use, rank after rank. Its tensors name, under "keys", one more that has their keys.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.checkpoint.pieces import BLOCK_VALUES, Later, Part, Pieces
from shardwright.sharding.checkpoint.storage import read_chunks
from shardwright.sharding.initial import Distribution
from shardwright.sharding.ranks import Ranks
from shardwright.sharding.stores.directory import places_of, table_full
from shardwright.sharding.stores.slots import Integers
from shardwright.sharding.table import Matrix, Shard, Table
from shardwright.sharding.tensor import ShardedTensor


def is_streamed(tensor: Tensor) -> TypeGuard[ShardedTensor]:
    return isinstance(tensor, ShardedTensor) and tensor.table.indirect and tensor.live


def dynamic_pieces(
    tensors: Mapping[str, Tensor], ranks: Ranks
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
        directories = {s: s.directory for s in table.shards.values() if s.directory}
        for path, waiting in ((f"{home}/waiting", True), (home, False)):
            entries = [d.entries(table.clock, waiting=waiting) for d in directories.values()]
            listed = torch.from_numpy(np.concatenate([np.empty((0, 3), np.int64), *entries]))
            sizes = ranks.gather_json(len(listed))
            top, total = sum(sizes[: ranks.rank]), sum(sizes)
            parts = list(_parts(listed, torch.arange(len(listed)), top))
            pieces[path] = Pieces(torch.empty(total, 3, dtype=torch.int64, device="meta"), parts)
        notes[home] = {"initial": [list(table.initial[0]), table.initial[1]]}
        used = {shard: torch.from_numpy(d.rows.used()) for shard, d in directories.items()}
        for path, tensor in own.items():
            parts, start = [], top
            for shard, rows in used.items():
                parts += _parts(shard.matrix(tensor.field), rows, start)
                start += len(rows)
            like = torch.empty(total, tensor.shape[1], dtype=tensor.dtype, device="meta")
            pieces[path], notes[path] = Pieces(like, parts), {"keys": home}
    return pieces, notes


def _parts(matrix: Matrix, rows: Tensor, top: int) -> Iterator[Part]:
    for block in row_blocks(len(rows), matrix.shape[1], BLOCK_VALUES):
        shape = torch.Size([block.stop - block.start, matrix.shape[1]])
        yield (top + block.start, 0), Later(shape, partial(matrix.__getitem__, rows[block]))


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
        assert shard.directory is not None
        positions, entries = _own_entries(folder, home, stored[home], shard)
        if tensor.field == "weight":
            waiting = _own_entries(folder, home, stored[f"{home}/waiting"], shard)[1]
            shard.directory.restore(waiting, table.clock, waiting=True)
            shard.restore_keys(entries)
        rows = shard.directory.rows.find(entries[:, 0])
        positions, rows = positions[rows >= 0], rows[rows >= 0]
        for (top, _), values in read_chunks(folder, path, stored[path]):
            own = slice(*positions.searchsorted([top, top + len(values)]))
            part = values[positions[own] - top].to(table.ranks.device)
            shard.matrix(tensor.field)[torch.from_numpy(rows[own])] = part


def _own_entries(
    folder: Path, path: str, entry: dict[str, Any], shard: Shard
) -> tuple[Integers, Integers]:
    """Where the shard's keys stand among all that are stored, and their entries."""
    positions, entries = [np.empty(0, np.int64)], [np.empty((0, 3), np.int64)]
    for (top, _), values in read_chunks(folder, path, entry):
        places = places_of(values.numpy()[:, 0], shard.table.rows)
        own = np.flatnonzero((shard.place.rows[0] <= places) & (places < shard.place.rows[1]))
        positions.append(top + own)
        entries.append(values.numpy()[own])
    return np.concatenate(positions), np.concatenate(entries)
