"""From the ids that reach a shard to their rows in its memory, where those differ."""

from dataclasses import replace

import numpy as np
import torch

from shardwright.errors import ShardwrightError
from shardwright.sharding.kernels.bags import Bags
from shardwright.sharding.storage.hash_index import Integers
from shardwright.sharding.tables.init import draw_for_keys
from shardwright.sharding.tables.table import Shard, Table


def locate(bags: Bags, learning: frozenset[Table], *, training: bool) -> Bags:
    """`bags` with rows in memory for ids. A key without a row gets zeros, and a weight of 0."""
    ids = bags.ids.cpu().numpy().copy()
    weights = bags.weights
    for shard, lanes in bags.lanes.of_shard.items():
        span = bags.span(lanes)
        if not shard.table.remapped or span.start == span.stop:
            continue
        learns = shard.table in learning
        memory_rows, absent = _memory_rows(shard, ids[span], learning=learns, training=training)
        ids[span] = memory_rows
        if len(absent) and learns:
            if weights is None:
                weights = torch.ones_like(bags.ids, dtype=shard.table.exact_dtype)
            weights[absent + span.start] = 0
    return replace(bags, ids=torch.from_numpy(ids).to(bags.ids.device), weights=weights)


def prefetch(bags: Bags) -> None:
    """Start to read the rows that these bags will need."""
    ids = bags.ids.cpu().numpy()
    for shard, lanes in bags.lanes.of_shard.items():
        if shard.cache:
            rows = ids[bags.span(lanes)]
            if shard.key_index:
                rows = shard.key_index.rows.find(rows)
                rows = rows[rows >= 0]
            shard.cache.prefetch(rows)


def _memory_rows(
    shard: Shard, ids: Integers, *, learning: bool, training: bool
) -> tuple[Integers, Integers]:
    """The row in memory of each of `ids` [n], and the positions of the ids that have no row."""
    table = shard.table
    key_index = shard.key_index
    rows = ids
    absent = new_rows = ids[:0]
    if key_index:
        if learning and training:
            rows, new_rows, evicted = key_index.admit(ids, table.clock, table.pinned_from)
            if len(evicted) and table.squared_norm is not None:
                shard.norm_change -= shard.squared_norm(torch.from_numpy(evicted))
        else:
            rows = key_index.rows.find(ids)
            if learning:  # a gradient is to come
                key_index.rows.stamps[rows[rows >= 0]] = table.clock
        absent = np.flatnonzero(rows < 0)
        rows[absent] = key_index.rows.capacity  # the spare row
    memory_rows = rows
    if shard.cache:
        try:
            memory_rows = shard.cache.slots_of(
                rows, table.clock, table.pinned_from, learning=learning
            )
        except ShardwrightError:
            if key_index and len(new_rows):  # the new keys would keep what their rows held before
                key_index.undo()
            raise
    if key_index and len(new_rows):
        _init_new_rows(shard, new_rows, key_index.rows.keys[new_rows])
    if len(absent):
        shard.reset(torch.from_numpy(memory_rows[absent[:1]]), torch.zeros(1, table.dim))
    return memory_rows, absent


def _init_new_rows(shard: Shard, rows: Integers, keys: Integers) -> None:
    """Give the `rows` [n] of newly admitted `keys` [n] their initial weights and state."""
    table = shard.table
    distribution, seed = table.initial
    weights = draw_for_keys(distribution, seed, keys, table.dim).to(table.dtype)
    memory_rows = shard.cache.find(rows) if shard.cache else rows
    shard.reset(torch.from_numpy(memory_rows), weights)
    if table.squared_norm is not None:
        shard.norm_change += float(weights.double().square().sum())
