"""A dynamic table as plain tensors: its keys in ascending order, and their rows."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.storage.key_index import positions_in_stripe, table_full
from shardwright.sharding.tables.table import Table


def gather_keyed(table: Table, field: str, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The keys [n] and their rows of `field` [n, width], on the CPU of every rank. Collective."""
    comm = table.comm.named(f"gathering table '{table.name}'")
    own_rows = {
        shard_plan: torch.from_numpy(shard.key_index.rows.used())
        for shard_plan, shard in table.shards.items()
        if shard.key_index
    }
    shard_plans = list(chain.from_iterable(table.stripes))
    own_counts = [len(own_rows.get(shard_plan, ())) for shard_plan in shard_plans]
    counts = comm.all_gather_ints(own_counts).sum(0).tolist()
    keys = torch.empty(sum(counts), dtype=torch.int64, device="cpu")
    values = torch.empty(sum(counts), width, dtype=dtype, device="cpu")
    parts = zip(shard_plans, keys.split(counts), values.split(counts), strict=True)
    for shard_plan, shard_keys, shard_values in parts:
        shard = table.shards.get(shard_plan)
        for block in row_blocks(len(shard_keys), width):  # the device need not hold the table
            if shard and shard.key_index:
                rows = own_rows[shard_plan][block]
                shard_keys[block] = torch.from_numpy(shard.key_index.rows.keys)[rows]
                shard_values[block] = shard.matrix(field)[rows]
            for part in (shard_keys[block], shard_values[block]):
                part.copy_(comm.broadcast_(part.to(comm.device), shard_plan.rank))
    ordered, order = keys.sort()
    return ordered, values[order]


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
    for shard_plan, shard in table.shards.items():
        assert shard.key_index is not None
        positions = positions_in_stripe(key_array, shard_plan.rows, table.rows)
        local_keys = key_array[positions]
        ages = np.ones_like(positions)
        sightings = np.zeros_like(positions)
        shard.key_index.restore([], table.clock, waiting=True)
        shard.restore_keys([np.stack([local_keys, ages, sightings], 1)])
        rows = shard.key_index.rows.find(local_keys)
        has_row = rows >= 0
        shard.assign("weight", torch.from_numpy(rows[has_row]), weights[positions[has_row]])
