"""From the ids that reach a shard to their places in its memory, where those differ."""

from dataclasses import replace

import numpy as np
import torch

from shardwright.errors import ShardwrightError
from shardwright.sharding.kernels.bags import Bags
from shardwright.sharding.storage.hash_index import Integers
from shardwright.sharding.tables.init import draw_for_keys
from shardwright.sharding.tables.table import Shard, Table


def locate(bags: Bags, learning: frozenset[Table], *, training: bool) -> Bags:
    """`bags` with places for ids. A key without a row gets a row of zeros, and a weight of 0."""
    ids, weights = bags.ids.cpu().numpy().copy(), bags.weights
    for shard, lanes in bags.lanes.of_shard.items():
        if shard.table.remapped and len(own := ids[bags.span(lanes)]):
            own[:], absent = _places(shard, own, shard.table in learning, training)
            if len(absent) and shard.table in learning:
                if weights is None:
                    weights = torch.ones_like(bags.ids, dtype=shard.table.exact_dtype)
                weights[absent + bags.span(lanes).start] = 0
    return replace(bags, ids=torch.from_numpy(ids).to(bags.ids.device), weights=weights)


def prefetch(bags: Bags) -> None:
    """Start to read the rows that these bags will need."""
    ids = bags.ids.cpu().numpy()
    for shard, lanes in bags.lanes.of_shard.items():
        if shard.cache:
            rows = ids[bags.span(lanes)]
            if shard.key_index:
                rows = (found := shard.key_index.rows.find(rows))[found >= 0]
            shard.cache.prefetch(rows)


def _places(
    shard: Shard, ids: Integers, learning: bool, training: bool
) -> tuple[Integers, Integers]:
    """Also returns which of the ids have no row."""
    table, rows, absent, new = shard.table, ids, ids[:0], ids[:0]
    if key_index := shard.key_index:
        if learning and training:
            rows, new, evicted = key_index.admit(ids, table.clock, table.pinned_from)
            if len(evicted) and table.squared_norm is not None:
                shard.norm_change -= shard.squared_norm(torch.from_numpy(evicted))
        else:
            rows = key_index.rows.find(ids)
            if learning:  # a gradient is to come
                key_index.rows.stamps[rows[rows >= 0]] = table.clock
        absent = np.flatnonzero(rows < 0)
        rows[absent] = key_index.rows.capacity  # the spare row
    places = rows
    if shard.cache:
        try:
            places = shard.cache.slots_of(rows, table.clock, table.pinned_from, learning=learning)
        except ShardwrightError:
            if key_index and len(new):  # they would keep what their rows held before
                key_index.undo()
            raise
    if key_index and len(new):
        first = draw_for_keys(*table.initial, key_index.rows.keys[new], table.dim).to(table.dtype)
        shard.reset(torch.from_numpy(shard.cache.find(new) if shard.cache else new), first)
        if table.squared_norm is not None:
            shard.norm_change += float(first.double().square().sum())
    if len(absent):
        shard.reset(torch.from_numpy(places[absent[:1]]), torch.zeros(1, table.dim))
    return places, absent
