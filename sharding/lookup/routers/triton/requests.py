"""The Triton router's first half: all that comes before its one read from the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.sharding.kernels.triton.launching import (
    key_dtype,
    launch_lanes,
)
from shardwright.sharding.lookup.features import Features
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.lookup.routers.triton import bucketize, layout
from shardwright.sharding.lookup.routers.triton.layout import DeviceRoute


class Slots(NamedTuple):
    """A batch's ids. See `fill_slots`. Tensors are [slots] unless they say otherwise."""

    ends: Tensor  # [keys * samples]: the running sum of the batch's lengths
    spans: Tensor  # [features, the fields of a span]
    ids: Tensor
    weights: Tensor | None
    buckets: Tensor
    targets: Tensor
    stacked_rows: Tensor | None  # if a sort by id needs them


class Requests(NamedTuple):
    """See `count_requests`."""

    sorted_buckets: Tensor  # [slots]
    by_bucket: Tensor | None  # [slots]: the slot at each place, if that is another
    by_id: Tensor | None  # [slots]: likewise, if a feature may be fetched
    opened: Tensor
    first_places: Tensor  # [feature shards]
    totals: Tensor  # the running sum of `sizes`, and last of whether the batch is bad


def cut_into_requests(
    route: Route, tables: DeviceRoute, features: Features
) -> tuple[Slots, Requests]:
    """The batch must have ids. If its weights learn, every feature is fetched."""
    may_fetch = tables.route.any_remote or features.weights_learn
    shard_count = len(tables.feature_shards)
    sizes = features.ids.new_empty(tables.size_count, dtype=torch.int64)
    slots = _fill_slots(route, tables, features, sizes[-1:], for_sort=may_fetch)
    count = len(slots.ids)

    sorted_buckets, by_bucket = slots.buckets, None
    if tables.route.any_striped:
        sorted_buckets, by_bucket = torch.sort(slots.buckets, stable=True)
    by_id = _order_by_bucket_and_id(slots) if may_fetch else None
    flag_count = 2 * count if may_fetch else count
    opens = sizes.new_empty(1 + flag_count, dtype=key_dtype(flag_count))
    launch_lanes(
        bucketize.mark_openers,
        count,
        count,
        slots.ids,
        slots.targets,
        sorted_buckets,
        by_bucket,
        by_id,
        opens,
    )
    opened = opens.cumsum_(0)

    first_places = sizes.new_empty(shard_count)
    launch_lanes(
        bucketize.count_requests,
        shard_count,
        tables.features,
        len(tables.features),
        tables.feature_shards,
        shard_count,
        slots.spans,
        count,
        sorted_buckets,
        opened,
        first_places,
        sizes,
        MAY_FETCH=may_fetch,
        FETCH_ALL=features.weights_learn,
    )
    requests = Requests(sorted_buckets, by_bucket, by_id, opened, first_places, sizes.cumsum_(0))
    return slots._replace(stacked_rows=None), requests


def _fill_slots(
    route: Route, tables: DeviceRoute, features: Features, bad: Tensor, *, for_sort: bool
) -> Slots:
    ids = features.ids.contiguous()
    lengths = features.lengths.contiguous().view(-1)
    weights = None if features.weights is None else features.weights.detach().float().contiguous()
    samples = features.lengths.shape[1]
    count = len(ids) * features.order.most_readers

    def empty(dtype: torch.dtype) -> Tensor:
        return ids.new_empty(count, dtype=dtype)

    by_rows = for_sort and not tables.route.any_hashed
    slots = Slots(
        ends=lengths.cumsum(0, dtype=torch.int64),
        spans=bad.new_empty(len(tables.features), layout.SPAN_FIELDS.value),
        ids=empty(torch.int64),
        weights=None if weights is None else empty(torch.float32),
        buckets=empty(torch.int32),
        targets=empty(torch.int64),
        stacked_rows=empty(key_dtype(tables.stacked_count)) if by_rows else None,
    )
    all_features = tables.features, len(tables.features)
    bags = slots.ends, len(lengths), samples
    launch_lanes(
        bucketize.find_spans,
        1,
        *all_features,
        features.order.index,
        *bags,
        len(ids),
        count,
        slots.spans,
        bad,
    )
    launch_lanes(
        bucketize.fill_slots,
        max(count, len(lengths)),
        *all_features,
        tables.buckets,
        len(tables.buckets),
        tables.stacked_count,
        route.output_width,
        slots.spans,
        lengths,
        *bags,
        ids,
        weights,
        len(ids),
        count,
        slots.ids,
        slots.weights,
        slots.buckets,
        slots.targets,
        slots.stacked_rows,
        bad,
        POOLED=route.pooled,
        ANY_HASHED=tables.route.any_hashed,
    )
    return slots


def _order_by_bucket_and_id(slots: Slots) -> Tensor:
    if slots.stacked_rows is not None:
        return torch.argsort(slots.stacked_rows, stable=True)
    by_id = torch.argsort(slots.ids, stable=True)
    return by_id[torch.argsort(slots.buckets[by_id], stable=True)]
