"""Loading dynamic tables, a chunk at a time. dynamic_saving.py describes how they are stored."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardwright.errors import ShardwrightError
from shardwright.planner.plan import Range
from shardwright.sharding.checkpoint.chunk_files import read_chunks
from shardwright.sharding.storage.hash_index import Integers
from shardwright.sharding.storage.key_index import (
    ENTRY_WIDTH,
    KEY,
    positions_in_stripe,
    table_full,
)
from shardwright.sharding.tables.init import Distribution
from shardwright.sharding.tables.table import Shard
from shardwright.sharding.weights.tensor import ShardedTensor


def load_dynamic(folder: Path, stored: dict[str, Any], path: str, tensor: ShardedTensor) -> None:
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
        blocks = _entry_blocks(folder, stored, path, _rows_for(shard, stored[path]))
        return (block[_owned(block, shard)] for block in blocks)

    assert shard.key_index is not None
    shard.key_index.restore(local_entries(f"{keys_path}/waiting"), shard.table.clock, waiting=True)
    shard.restore_keys(local_entries(keys_path))


def _load_keyed_rows(
    folder: Path, stored: dict[str, Any], path: str, shard: Shard, field: str
) -> None:
    """Copy each stored row to the row that its key has in the shard's matrix `field`."""
    assert shard.key_index is not None
    index = shard.key_index.rows
    keys_path = stored[path]["keys"]
    stored_rows = _rows_for(shard, stored[keys_path])
    # Keys and values are stored in the same order, but format 1 cuts them at different rows.
    entry_blocks = _entry_blocks(folder, stored, keys_path, stored_rows)
    entries = np.empty((0, ENTRY_WIDTH), np.int64)
    for _, values in read_chunks(folder, path, stored[path], stored_rows):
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


def _rows_for(shard: Shard, stored_keys: dict[str, Any]) -> Range:
    """The stored rows, in whole chunks, among which are all keys that belong to `shard`."""
    if stored_keys.get("capacity") != shard.table.rows:  # format 1, or keys now hash elsewhere
        return 0, stored_keys["shape"][0]
    start, stop = shard.place.rows
    edges = [
        edge
        for chunk in stored_keys["chunks"]
        if chunk["places"][0] < stop and start < chunk["places"][1]
        for edge in (chunk["start"][0], chunk["start"][0] + chunk["shape"][0])
    ]
    return min(edges, default=0), max(edges, default=0)


def _entry_blocks(
    folder: Path, stored: dict[str, Any], path: str, rows: Range
) -> Iterator[Integers]:
    return (values.numpy() for _, values in read_chunks(folder, path, stored[path], rows))


def _owned(entries: Integers, shard: Shard) -> Integers:
    """The positions in `entries` [keys, ENTRY_WIDTH] of the keys that belong to `shard`."""
    return positions_in_stripe(entries[:, KEY], shard.place.rows, shard.table.rows)
