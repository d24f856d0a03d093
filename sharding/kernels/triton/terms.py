"""Sorts the terms of some backward passes by row. row_sums.py explains the words."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from shardwright.sharding.kernels.bags import BagsGradient
from shardwright.sharding.kernels.triton import row_sums
from shardwright.sharding.kernels.triton.launching import (
    MOST_TILE_COLUMNS,
    first_value,
    key_dtype,
    launch,
    launch_lanes,
    tile_for,
    vector_width,
)
from shardwright.sharding.tables.table import Shard
from shardwright.sharding.transfer import upload

_PIECE: int = row_sums.PIECE.value
_NONE = -1  # in place of a first key or a padding row


class Runs(NamedTuple):
    """The first arguments of `sum_runs`."""

    keys: Tensor  # [terms], ascending
    sources: Tensor  # [terms]
    scales: Tensor | None  # [terms]
    term_count: int
    base: int
    piece_sums: Tensor  # [pieces, stride]
    stride: int


def empty_piece_sums(keys: Tensor, stride: int) -> Tensor:
    """It has a last row that no piece has, so that it is never an empty tensor."""
    pieces = len(keys) // _PIECE + len(keys) // _PIECE**2
    return keys.new_empty(pieces + 1, stride, dtype=torch.float32)


def sum_pieces_(runs: Runs, shards: Tensor, vector: int) -> None:
    """Fill `runs.piece_sums`. A row of `shards` starts with a first key, height and width."""
    small_pieces = runs.term_count // _PIECE
    columns = tile_for(runs.stride, MOST_TILE_COLUMNS // 2).columns
    for size, sources, scales, first_sum in (
        (_PIECE, runs.sources, runs.scales, 0),
        (_PIECE**2, None, None, small_pieces),
    ):
        if runs.term_count >= size:
            launch(
                row_sums.sum_pieces,
                (runs.term_count // size, triton.cdiv(runs.stride, columns)),
                shards,
                len(shards),
                runs.keys,
                sources,
                scales,
                runs.base,
                runs.piece_sums,
                first_sum,
                runs.stride,
                FIELDS=shards.shape[1],
                TERMS=size,
                VECTOR=vector,
                COLUMNS=columns,
            )


class SortedTerms:
    """The terms that `passes` have for `shards`."""

    def __init__(self, passes: Sequence[BagsGradient], shards: Sequence[Shard]) -> None:
        heights = [len(shard.weight) for shard in shards]
        widths = [shard.place.width for shard in shards]
        *first_keys, self._no_key = accumulate(heights, initial=0)
        self.first_keys = dict(zip(shards, first_keys, strict=True))
        self._device = shards[0].weight.device

        passes = [one for one in passes if len(one.bags.ids)]
        self._messages = [one.values for one in passes]  # the sources point into them
        all_widths = {width for one in passes for width in one.kernel.widths}
        self.vector = vector_width(torch.float32, [*all_widths, *map(first_value, self._messages)])

        keys, sources = self._list_terms(passes)
        keys, order = torch.sort(keys, stable=True)
        scales = _weights_of(passes)
        self.runs = Runs(
            keys=keys,
            sources=sources[order],
            scales=None if scales is None else scales[order],
            term_count=len(keys),
            base=0,
            piece_sums=empty_piece_sums(keys, max(widths)),
            stride=max(widths),
        )
        if len(keys) >= _PIECE:
            fields = np.column_stack([first_keys, heights, widths])
            sum_pieces_(self.runs, upload(fields, self._device), self.vector)

    def _list_terms(self, passes: Sequence[BagsGradient]) -> tuple[Tensor, Tensor]:
        """Keys and sources, pass after pass. In place of no terms there is one that has no key."""
        *firsts, count = accumulate((len(one.bags.ids) for one in passes), initial=0)
        keys = torch.empty(max(count, 1), dtype=key_dtype(self._no_key), device=self._device)
        sources = torch.empty_like(keys, dtype=torch.int64)
        if not count:
            keys.fill_(self._no_key)
        for one, first in zip(passes, firsts, strict=True):
            bags = one.bags
            shards = [
                (self.first_keys.get(shard, _NONE), _padding_row(shard, one.padding))
                for shard in one.kernel.shards
            ]
            launch_lanes(
                row_sums.list_terms,
                len(bags.ids),
                upload(np.array(shards, np.int64), self._device),
                len(shards),
                bags.starts,
                bags.offsets,
                bags.positions,
                len(bags.positions),
                bags.ids,
                len(bags.ids),
                first_value(one.values),
                keys,
                sources,
                first,
                self._no_key,
            )
        return keys, sources

    def spans_of(self, shards: Sequence[Shard]) -> Tensor:
        """[shards, 2]: where the terms of each start and end."""
        keys = self.runs.keys
        bounds = [(self.first_keys[s], self.first_keys[s] + len(s.weight)) for s in shards]
        on_host = torch.tensor(bounds, dtype=keys.dtype, device="cpu")
        return torch.searchsorted(keys, upload(on_host, self._device))


def _padding_row(shard: Shard, padding: int | None) -> int:
    return _NONE if padding is None else padding - shard.place.rows[0]


def _weights_of(passes: Sequence[BagsGradient]) -> Tensor | None:
    """[terms], with ones for the passes that have no weights, or None if that is all of them."""
    all_bags = [one.bags for one in passes]
    if all(bags.weights is None for bags in all_bags):
        return None
    if len(all_bags) == 1:
        return all_bags[0].weights
    return torch.cat(
        [
            torch.ones_like(bags.ids, dtype=torch.float32) if bags.weights is None else bags.weights
            for bags in all_bags
        ]
    )
