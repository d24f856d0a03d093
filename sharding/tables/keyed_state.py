"""A dynamic table as plain tensors: its keys in ascending order, and their rows."""

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding.storage.key_index import places_of, table_full
from shardwright.sharding.tables.table import Table


def gather_keyed(table: Table, field: str, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The keys [n] and their rows of `field` [n, width], on the CPU of every rank. Collective."""
    comm = table.comm.named(f"gathering table '{table.name}'")
    device = comm.device
    keys = [torch.empty(0, dtype=torch.int64, device=device)]
    values = [torch.empty(0, width, dtype=dtype, device=device)]
    for shard in table.shards.values():
        assert shard.key_index is not None
        used = shard.key_index.rows.used()
        keys.append(torch.from_numpy(shard.key_index.rows.keys[used]).to(device))
        values.append(shard.matrix(field)[torch.from_numpy(used)])
    all_keys = torch.cat(comm.all_gather(torch.cat(keys))).cpu()
    rows = torch.cat(comm.all_gather(torch.cat(values))).cpu()
    ordered, order = all_keys.sort()
    return ordered, rows.view(-1, width)[order]


def assign_keyed(table: Table, keys: Tensor, weights: Tensor) -> None:
    """Replace the table's rows by `keys` [n] and `weights` [n, dim]. Optimizer state is reset."""
    assert table.dynamic is not None
    shaped = keys.dim() == 1 and weights.shape == (len(keys), table.dim)
    if not shaped or keys.dtype != torch.int64 or len(keys.unique()) < len(keys):
        raise ShardwrightError(
            f"dynamic table '{table.name}' takes distinct int64 keys, a row of {table.dim} each"
        )
    if len(keys) > table.rows:
        raise table_full(table.name)
    key_array = keys.cpu().numpy()
    table.squared_norm = None
    hashed_rows = places_of(key_array, table.rows)
    for shard_plan, shard in table.shards.items():
        assert shard.key_index is not None
        start, stop = shard_plan.rows
        positions = np.flatnonzero((start <= hashed_rows) & (hashed_rows < stop))
        local_keys = key_array[positions]
        ages = np.ones_like(positions)
        sightings = np.zeros_like(positions)
        shard.key_index.restore([], table.clock, waiting=True)
        shard.restore_keys([np.stack([local_keys, ages, sightings], 1)])
        rows = shard.key_index.rows.find(local_keys)
        has_row = rows >= 0
        shard.assign("weight", torch.from_numpy(rows[has_row]), weights[positions[has_row]])
