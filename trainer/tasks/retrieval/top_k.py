"""Each query's best items, exactly, from a catalogue whose table is sharded.

Queries go to the ranks that hold the table. Each scores its own rows a block at a time, and sends
back its best k. Scores are summed in float64 and then rounded to float32, so that the shape of a
block does not decide between equal items. Of equal scores, the lower item comes first.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.tables.layout import layout_of
from shardwright.sharding.tables.table import Table
from shardwright.sharding.transfer import upload
from shardwright.trainer.data.interactions.lists import Lists
from shardwright.trainer.randomness import Integers
from shardwright.trainer.tasks.retrieval.sizes import ITEMS_AT_ONCE, scores_at_once

_LAST_ITEM = 2**32 - 1


class TopItems(NamedTuple):
    """Both are [queries, k], from the best on. Where no item is left, -1 has the score -inf."""

    items: Tensor
    scores: Tensor


class Catalogue:
    """`item_vectors` gives [n, dim] for n items. It is collective, as a lookup in `table` is."""

    def __init__(self, table: Table, item_vectors: Callable[[Integers], Tensor]) -> None:
        self._item_vectors = item_vectors
        layout = layout_of(table).with_whole_rows(table.dim)
        self._comm = layout.comm.named("ranking the catalogue")
        step = ITEMS_AT_ONCE
        if table.cache_rows is not None:
            step = min(step, *(table.rows_in_memory(place) for (place,) in table.stripes))
        blocks_by_rank = [
            [
                range(start, min(start + step, tile.rows[1]))
                for tile in tiles
                for start in range(*tile.rows, step)
            ]
            for tiles in layout.tiles_by_rank
        ]
        # A rank that has finished still takes part in the others' lookups.
        own = blocks_by_rank[self._comm.rank]
        self._blocks = own + [range(0)] * (max(map(len, blocks_by_rank)) - len(own))

    def top(self, queries: Tensor, seen: Lists, k: int) -> TopItems:
        """For this rank's `queries` [n, dim], without the items each has `seen`. Collective."""
        comm = self._comm
        by_rank = [part.view(-1, queries.shape[1]) for part in comm.all_gather(queries.float())]
        all_queries = torch.cat(by_rank).double()
        all_seen = Lists(*(np.concatenate(comm.all_gather_int_lists(each)) for each in seen))
        seen_queries = all_seen.owners
        no_item = _keys(queries.new_full((1,), -torch.inf).float(), _LAST_ITEM)
        best = no_item.repeat(len(all_queries), k)
        for block in self._blocks:
            vectors = self._item_vectors(np.arange(block.start, block.stop))
            if block:
                inside = (block.start <= all_seen.values) & (all_seen.values < block.stop)
                pairs = np.stack([seen_queries[inside], all_seen.values[inside] - block.start])
                _merge_block(best, all_queries, vectors.double(), block.start, pairs)
        return _ranking(_merge_ranks(best, [len(part) for part in by_rank], comm))


def _merge_block(
    best: Tensor, queries: Tensor, vectors: Tensor, first: int, seen: Integers
) -> None:
    """Update the keys `best` [queries, k] with the items from `first` on.

    `seen` [2, pairs] has queries in ascending order, over the places of their items in the block.
    """
    k = best.shape[1]
    step = max(1, scores_at_once(on_cpu=queries.is_cpu) // len(vectors))
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        with torch.autocast(queries.device.type, enabled=False):
            scores = (queries[rows] @ vectors.t()).float()
        low, high = seen[0].searchsorted([rows.start, rows.stop])
        seen_queries, seen_items = upload(seen[:, low:high].copy(), scores.device)
        scores[seen_queries - start, seen_items] = -torch.inf
        # Late in a large catalogue, a block has nothing for most queries.
        (gaining,) = (_keys(scores.amax(1), first) > best[rows, -1]).nonzero(as_tuple=True)
        if len(gaining) < len(scores):
            scores = scores[gaining]
        merged = torch.cat([best[start + gaining], _best_keys(scores, first, k)], 1)
        best[start + gaining] = merged.topk(k).values


def _best_keys(scores: Tensor, first: int, k: int) -> Tensor:
    """Keys that include each query's best k, of `scores` [queries, items from `first` on]."""
    count = min(k + 1, scores.shape[1])
    values, places = scores.topk(count)
    keys = _keys(values, first + places)
    if count > k:  # where the last two are equal, torch may have taken any of the equal items
        (tied,) = (values[:, -1] == values[:, -2]).nonzero(as_tuple=True)
        items = first + torch.arange(scores.shape[1], device=scores.device)
        keys[tied] = _keys(scores[tied], items).topk(count).values
    return keys


def _merge_ranks(best: Tensor, counts: list[int], comm: Communicator) -> Tensor:
    """From this rank's best for all queries, to the best of all ranks for its own."""
    k = best.shape[1]
    own = counts[comm.rank]
    arrived = comm.all_to_all(best.view(-1), [n * k for n in counts], [own * k] * comm.size)
    side_by_side = arrived.view(comm.size, own, k).transpose(0, 1).reshape(own, comm.size * k)
    return side_by_side.topk(k).values


def _keys(scores: Tensor, items: Tensor | int) -> Tensor:
    """Whole numbers that are higher for a better item: the score's bits, and then the item's."""
    bits = (scores + 0.0).view(torch.int32)  # the sum makes -0 equal to 0
    return (_in_order(bits).long() << 32) + (_LAST_ITEM - items)


def _in_order(bits: Tensor) -> Tensor:
    """From a float's bits to an int32 that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _ranking(keys: Tensor) -> TopItems:
    scores = _in_order((keys >> 32).int()).view(torch.float32)
    items = _LAST_ITEM - (keys & _LAST_ITEM)
    return TopItems(items.masked_fill_(scores == -torch.inf, -1), scores)
