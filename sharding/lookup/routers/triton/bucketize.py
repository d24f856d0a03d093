"""The programs that check a batch and count its requests. layout.py explains the words.

They run before the host learns of bad input, so they stay in bounds whatever the batch holds.
"""

import triton
import triton.language as tl

from shardwright import splitmix
from shardwright.sharding.kernels.triton.common import count_at_most, lanes_of_program, last_at_most
from shardwright.sharding.lookup.routers.triton import layout
from shardwright.sharding.lookup.routers.triton.layout import start_of_bag

(_SHIFT_1, _FACTOR_1), (_SHIFT_2, _FACTOR_2) = (map(tl.constexpr, r) for r in splitmix.ROUNDS)
_LAST_SHIFT = tl.constexpr(splitmix.LAST_SHIFT)


@triton.jit(do_not_specialize=["feature_count", "bag_count", "samples", "id_count", "slot_count"])
def find_spans(
    features: tl.tensor,
    feature_count: tl.tensor,
    feature_keys: tl.tensor,
    ends: tl.tensor,
    bag_count: tl.tensor,
    samples: tl.tensor,
    id_count: tl.tensor,
    slot_count: tl.tensor,
    spans: tl.tensor,
    bad: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Write each feature's row of `spans`, except for its field `FETCHED`. One program runs this.

    `bad` becomes 1 if the batch's lengths do not add up to its number of ids, and otherwise 0.
    """
    tl.store(bad, (tl.load(ends + bag_count - 1) != id_count).to(tl.int64))
    slots_before = tl.zeros([], tl.int64)
    values_before = tl.zeros([], tl.int64)
    done = tl.zeros([], tl.int64)
    while done < feature_count:
        feature = done + tl.arange(0, LANES)
        exists = feature < feature_count
        first_bag = tl.load(feature_keys + feature, exists, other=0) * samples
        first_id = tl.minimum(tl.maximum(start_of_bag(ends, first_bag, exists), 0), id_count)
        end = start_of_bag(ends, first_bag + samples, exists)
        slots = tl.minimum(tl.maximum(end, first_id), id_count) - first_id
        slot_end = slots_before + tl.cumsum(slots, 0)
        first_slot = tl.minimum(slot_end - slots, slot_count)
        dim = tl.load(features + feature * layout.FEATURE_FIELDS + layout.DIM, exists, other=0)
        first_value = values_before + tl.cumsum(slots * dim, 0) - slots * dim

        span = spans + feature * layout.SPAN_FIELDS
        tl.store(span + layout.FIRST_SLOT, first_slot, exists)
        tl.store(span + layout.SLOTS, tl.minimum(slot_end, slot_count) - first_slot, exists)
        tl.store(span + layout.SPAN_DIM, dim, exists)
        tl.store(span + layout.FIRST_ID, first_id, exists)
        tl.store(span + layout.FIRST_BAG, first_bag, exists)
        tl.store(span + layout.FIRST_VALUE, first_value, exists)
        slots_before += tl.sum(slots)
        values_before += tl.sum(slots * dim)
        done += LANES


@triton.jit
def find_span(spans: tl.tensor, feature_count: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Each slot's feature, its place among that feature's slots, and whether it has an id."""
    feature = last_at_most(spans + layout.FIRST_SLOT, layout.SPAN_FIELDS, feature_count, slots)
    span = spans + feature * layout.SPAN_FIELDS
    place = slots - tl.load(span + layout.FIRST_SLOT)
    return feature, place, place < tl.load(span + layout.SLOTS)


@triton.jit
def _hashed_rows(keys: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """As `places_of` in storage/key_index.py."""
    bits = keys.to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> _SHIFT_1)) * _FACTOR_1
    bits = (bits ^ (bits >> _SHIFT_2)) * _FACTOR_2
    bits = bits ^ (bits >> _LAST_SHIFT)
    return (bits % rows.to(tl.uint64, bitcast=True)).to(tl.int64, bitcast=True)


@triton.jit(
    do_not_specialize=[
        *("feature_count", "bucket_count", "stacked_count", "output_width"),
        *("bag_count", "samples", "id_count", "slot_count"),
    ]
)
def fill_slots(
    features: tl.tensor,
    feature_count: tl.tensor,
    buckets: tl.tensor,
    bucket_count: tl.tensor,
    stacked_count: tl.tensor,
    output_width: tl.tensor,
    spans: tl.tensor,
    lengths: tl.tensor,
    ends: tl.tensor,
    bag_count: tl.tensor,
    samples: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    id_count: tl.tensor,
    slot_count: tl.tensor,
    slot_ids: tl.tensor,
    slot_weights: tl.tensor,
    slot_buckets: tl.tensor,
    slot_targets: tl.tensor,
    stacked_rows: tl.tensor,
    bad: tl.tensor,
    POOLED: tl.constexpr,
    ANY_HASHED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fill the arrays [slot_count], and set `bad` if a length or an id is out of range.

    A slot's target is where its bag's vector starts in the flat output. Empty slots sort last.
    The grid covers the slots, and the bags.
    """
    slots = lanes_of_program(LANES)
    length = tl.load(lengths + slots, slots < bag_count, other=0)
    feature, place, has_id = find_span(spans, feature_count, slots)
    span = spans + feature * layout.SPAN_FIELDS
    fields = features + feature * layout.FEATURE_FIELDS
    origin = tl.load(span + layout.FIRST_ID) + place
    value = tl.load(ids + origin, has_id, other=0).to(tl.int64)
    rows = tl.load(fields + layout.ROWS)
    row = value
    if ANY_HASHED:
        row = tl.where(tl.load(fields + layout.HASHED) != 0, _hashed_rows(value, rows), value)
    outside = (row < 0) | (row >= rows)
    if tl.max((outside | (length < 0) | (length > id_count)).to(tl.int32)) > 0:
        tl.store(bad, 1)

    stacked = tl.load(fields + layout.STACKED_BASE) + tl.where(outside, 0, row)
    bucket = last_at_most(buckets + layout.STACKED_TOP, layout.BUCKET_FIELDS, bucket_count, stacked)
    if POOLED:
        sample = count_at_most(ends + tl.load(span + layout.FIRST_BAG), samples, origin)
        target = sample * output_width + tl.load(fields + layout.COLUMN)
    else:
        target = tl.load(span + layout.FIRST_VALUE) + place * tl.load(span + layout.SPAN_DIM)

    exists = slots < slot_count
    shift = tl.load(buckets + bucket * layout.BUCKET_FIELDS + layout.ID_SHIFT)
    tl.store(slot_ids + slots, value - shift, exists)
    # The number `bucket_count` is taken by the bucket that stands for no ids.
    tl.store(slot_buckets + slots, tl.where(has_id, bucket, bucket_count + 1).to(tl.int32), exists)
    tl.store(slot_targets + slots, target, exists)
    if weights is not None:
        tl.store(slot_weights + slots, tl.load(weights + origin, has_id, other=0.0), exists)
    if stacked_rows is not None:
        stacked = tl.where(has_id, stacked, stacked_count)
        tl.store(stacked_rows + slots, stacked.to(stacked_rows.dtype.element_ty), exists)


@triton.jit
def slot_at(order: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Without an `order`, the slots are sorted as they are."""
    return places if order is None else tl.load(order + places, mask, other=0)


@triton.jit
def _differs_from_last(
    values: tl.tensor, order: tl.tensor, places: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    own = tl.load(values + slot_at(order, places, mask), mask, other=0)
    return own != tl.load(values + slot_at(order, places - 1, mask), mask, other=0)


@triton.jit(do_not_specialize=["slot_count"])
def mark_openers(
    slot_count: tl.tensor,
    slot_ids: tl.tensor,
    slot_targets: tl.tensor,
    sorted_buckets: tl.tensor,
    by_bucket: tl.tensor,
    by_id: tl.tensor,
    opens: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Fill `opens`: a 0, a flag for each place that opens a part, and one if it opens an id."""
    places = lanes_of_program(LANES)
    exists = places < slot_count
    inner = exists & (places > 0)
    opens_bucket = (places == 0) | _differs_from_last(sorted_buckets, None, places, inner)
    opens_part = opens_bucket | _differs_from_last(slot_targets, by_bucket, places, inner)
    tl.store(opens + places, 0, places == 0)
    tl.store(opens + 1 + places, opens_part.to(opens.dtype.element_ty), exists)
    if by_id is not None:
        opens_id = opens_bucket | _differs_from_last(slot_ids, by_id, places, inner)
        tl.store(opens + 1 + slot_count + places, opens_id.to(opens.dtype.element_ty), exists)


@triton.jit
def _between(opened: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    return (tl.load(opened + end) - tl.load(opened + start)).to(tl.int64)


@triton.jit(do_not_specialize=["feature_count", "shard_count", "slot_count"])
def count_requests(
    features: tl.tensor,
    feature_count: tl.tensor,
    feature_shards: tl.tensor,
    shard_count: tl.tensor,
    spans: tl.tensor,
    slot_count: tl.tensor,
    sorted_buckets: tl.tensor,
    opened: tl.tensor,
    first_places: tl.tensor,
    sizes: tl.tensor,
    MAY_FETCH: tl.constexpr,
    FETCH_ALL: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Choose which features are fetched, and fill `first_places` [feature shards] and `sizes`.

    `opened` is the running sum of `opens`. `sizes` has a 0, the three sections of `totals`, and
    each feature's number of ids.
    """
    lanes = lanes_of_program(LANES)
    exists = lanes < shard_count
    shard = feature_shards + tl.where(exists, lanes, 0) * layout.FEATURE_SHARD_FIELDS
    bucket = tl.load(shard + layout.BUCKET)
    start = count_at_most(sorted_buckets, slot_count, bucket - 1)
    end = count_at_most(sorted_buckets, slot_count, bucket)
    feature = tl.load(shard + layout.FEATURE)
    span = spans + feature * layout.SPAN_FIELDS

    fetched = tl.full([LANES], FETCH_ALL, tl.int1)
    if MAY_FETCH:
        first = tl.load(span + layout.FIRST_SLOT)
        last = first + tl.load(span + layout.SLOTS)
        fewer = _between(opened + slot_count, first, last) < _between(opened, first, last)
        remote = tl.load(features + feature * layout.FEATURE_FIELDS + layout.REMOTE) != 0
        fetched |= fewer & remote
    # All shards of a feature write the same value.
    tl.store(span + layout.FETCHED, fetched.to(tl.int64), exists)

    requests = _between(opened + tl.where(fetched, slot_count, 0), start, end)
    own = sizes + 1 + lanes
    tl.store(first_places + lanes, start, exists)
    tl.store(sizes + lanes, 0, lanes == 0)
    tl.store(own + layout.REQUESTS * shard_count, requests, exists)
    tl.store(own + layout.IDS * shard_count, tl.where(fetched, requests, end - start), exists)
    width = tl.load(shard + layout.BLOCK_WIDTH)
    tl.store(own + layout.VALUES * shard_count, requests * width, exists)
    is_feature = lanes < feature_count
    slots = tl.load(spans + lanes * layout.SPAN_FIELDS + layout.SLOTS, is_feature, other=0)
    tl.store(own + (layout.VALUES + 1) * shard_count, slots, is_feature)
