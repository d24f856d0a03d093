"""A dynamic table as plain tensors: its keys in ascending order, and their rows."""

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding.storage.key_index import places_of, table_full
from shardwright.sharding.tables.table import Table


def gather_keyed(table: Table, field: str, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """On the CPU of every rank. Collective."""
    device = table.comm.device
    keys = [torch.empty(0, dtype=torch.int64, device=device)]
    values = [torch.empty(0, width, dtype=dtype, device=device)]
    for shard in table.shards.values():
        assert shard.key_index is not None
        used = shard.key_index.rows.used()
        keys.append(torch.from_numpy(shard.key_index.rows.keys[used]).to(device))
        values.append(shard.matrix(field)[torch.from_numpy(used)])
    all_keys, rows = (
        torch.cat(table.comm.all_gather(torch.cat(own))).cpu() for own in (keys, values)
    )
    ordered, order = all_keys.sort()
    return ordered, rows.view(-1, width)[order]


def assign_keyed(table: Table, keys: Tensor, weights: Tensor) -> None:
    """Replace all that the table holds. Optimizer state starts afresh."""
    assert table.dynamic is not None
    shaped = keys.dim() == 1 and weights.shape == (len(keys), table.dim)
    if not shaped or keys.dtype != torch.int64 or len(keys.unique()) < len(keys):
        raise ShardwrightError(
            f"dynamic table '{table.name}' takes distinct int64 keys, a row of {table.dim} each"
        )
    if len(keys) > table.rows:
        raise table_full(table.name)
    listed, table.squared_norm = keys.cpu().numpy(), None
    places = places_of(listed, table.rows)
    for place, shard in table.shards.items():
        assert shard.key_index is not None
        own = np.flatnonzero((place.rows[0] <= places) & (places < place.rows[1]))
        shard.key_index.restore([], table.clock, waiting=True)
        shard.restore_keys([np.stack([listed[own], np.ones_like(own), np.zeros_like(own)], 1)])
        rows = shard.key_index.rows.find(listed[own])
        shard.assign("weight", torch.from_numpy(rows[rows >= 0]), weights[own[rows >= 0]])
