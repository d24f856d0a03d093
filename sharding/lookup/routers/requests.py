"""The portable router's first half: each id's bucket, and the requests that the ids make."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.lookup.features import Features
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.lookup.routers.indexes import RouteIndexes
from shardwright.sharding.lookup.routers.ranges import (
    concatenated_ranges,
    cumulative,
    differs_from_last,
    enumerate_ranges,
    sums_between,
)
from shardwright.splitmix import LAST_SHIFT, ROUNDS


class Ids(NamedTuple):
    """A batch's ids, feature after feature. Tensors are [ids] unless they say otherwise."""

    values: Tensor
    weights: Tensor | None
    origins: Tensor | None  # where each is in the batch; None if in the same place
    features: Tensor
    bags: Tensor  # among its feature's; without pooling, each id is a bag
    buckets: Tensor
    feature_starts: Tensor  # [features + 1]
    bad: Tensor  # []: a length or an id is, and the other tensors are in range but meaningless
    samples: int
    batch_ids: int


class Requests(NamedTuple):
    """The ids in `order` are request after request. Features stay where they are in it."""

    order: Tensor  # [ids]
    fetched: Tensor  # a mask [ids]: its feature asks for distinct ids
    opens: Tensor  # a mask [ids] over `order`: it is the first of its request
    sent: Tensor  # a mask [ids] over `order`: it is in the message
    bucket_requests: Tensor  # [buckets + 2]: the number of each bucket's first request
    bucket_ids: Tensor  # [buckets + 2]: the same among the ids that are sent
    term_starts: Tensor  # [features + 1]: the same among the terms; see assembly.py


def read_ids(features: Features, route: Route, indexes: RouteIndexes, dtype: torch.dtype) -> Ids:
    """Reads the device only if the batch has keys that no feature, or several, read."""
    values = features.ids.long()
    weights = None if features.weights is None else features.weights.detach().to(dtype, copy=True)
    batch_ids = total = len(values)
    lengths, bad = _safe_lengths(features.lengths.long(), batch_ids)
    counts = lengths.sum(1)
    origins = None
    if not features.order.is_identity:
        keys = features.order.index
        if not features.order.is_permutation:
            total = int(counts[keys].sum())
        origins = concatenated_ranges(cumulative(counts)[keys], counts[keys], total)
        lengths = lengths[keys]
        counts = counts[keys]
        values = values[origins]
        weights = None if weights is None else weights[origins]

    feature, bags = enumerate_ranges(counts, total)
    samples = lengths.shape[1]
    if route.pooled:
        bags = torch.repeat_interleave(lengths.flatten(), output_size=total) - feature * samples
    limits = indexes.rows[feature]
    rows = values
    if indexes.route.any_hashed:
        rows = torch.where(indexes.hashed[feature], _hashed_rows(values, limits), values)
    safe_rows = torch.minimum(rows.clamp(min=0), limits - 1)
    buckets = feature
    if indexes.route.any_striped:
        stacked_rows = safe_rows + indexes.row_bases[feature]
        buckets = torch.searchsorted(indexes.stacked_tops, stacked_rows, right=True) - 1
    return Ids(
        values=values,
        weights=weights,
        origins=origins,
        features=feature,
        bags=bags,
        buckets=buckets,
        feature_starts=cumulative(counts),
        bad=bad | (safe_rows != rows).any(),
        samples=samples,
        batch_ids=batch_ids,
    )


def _safe_lengths(lengths: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """`lengths`, or in place of bad ones some that sum to `total`, and whether they were bad."""
    bad = ((lengths < 0) | (lengths > total)).any() | (lengths.sum() != total)
    stand_in = lengths.new_zeros(lengths.shape)
    stand_in[:1, :1].fill_(total)
    return torch.where(bad, stand_in, lengths), bad


def _hashed_rows(keys: Tensor, rows: Tensor) -> Tensor:
    """As `places_of` in storage/key_index.py, whose unsigned arithmetic torch does not have."""

    def shifted(bits: Tensor, shift: int) -> Tensor:
        return torch.bitwise_and(bits >> shift, 2 ** (64 - shift) - 1)

    bits = keys
    for shift, factor in ROUNDS:
        bits = (bits ^ shifted(bits, shift)) * int(np.uint64(factor).view(np.int64))
    bits = bits ^ shifted(bits, LAST_SHIFT)
    return (shifted(bits, 1) % rows * 2 + (bits & 1)) % rows


def cut_into_requests(ids: Ids, indexes: RouteIndexes, *, fetch_all: bool) -> Requests:
    """Each feature's requests, of whichever kind makes fewer. With `fetch_all`, distinct ids."""
    buckets = ids.buckets
    order = torch.arange(len(buckets), device=buckets.device)
    if indexes.route.any_striped:
        buckets, order = torch.sort(buckets, stable=True)
    opens_bucket = differs_from_last(buckets)
    opens = opens_bucket | differs_from_last(ids.bags[order])
    fetched = torch.zeros_like(opens)
    if fetch_all or indexes.route.any_remote:
        by_id = _order_by_bucket_and_id(ids, indexes)
        opens_id = opens_bucket | differs_from_last(ids.values[by_id])
        distinct = sums_between(opens_id, ids.feature_starts)
        fetches = indexes.remote & (distinct < sums_between(opens, ids.feature_starts))
        fetched = (fetches | fetch_all)[ids.features]
        order = torch.where(fetched, by_id, order)
        opens = torch.where(fetched, opens_id, opens)
    sent = opens | ~fetched
    bucket_edges = torch.searchsorted(buckets, indexes.bucket_numbers)
    return Requests(
        order=order,
        fetched=fetched,
        opens=opens,
        sent=sent,
        bucket_requests=cumulative(opens)[bucket_edges],
        bucket_ids=cumulative(sent)[bucket_edges],
        term_starts=cumulative(opens | fetched)[ids.feature_starts],
    )


def _order_by_bucket_and_id(ids: Ids, indexes: RouteIndexes) -> Tensor:
    if not indexes.route.any_hashed:
        return torch.argsort(ids.values + indexes.row_bases[ids.features], stable=True)
    by_id = torch.argsort(ids.values, stable=True)
    return by_id[torch.argsort(ids.buckets[by_id], stable=True)]
