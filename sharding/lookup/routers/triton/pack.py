"""The program that writes the messages of ids. layout.py and protocol.py explain the words."""

import triton
import triton.language as tl

from shardwright.sharding.kernels.triton.common import lanes_of_program, last_at_most
from shardwright.sharding.lookup.routers.triton import layout
from shardwright.sharding.lookup.routers.triton.bucketize import find_span, slot_at
from shardwright.sharding.lookup.routers.triton.layout import total_before


@triton.jit
def _places_in_message(
    feature_shards: tl.tensor,
    shard_count: tl.tensor,
    totals: tl.tensor,
    shard: tl.tensor,
    ID_WORDS: tl.constexpr,
    WEIGHT_WORDS: tl.constexpr,
) -> tl.tensor:
    """Where a feature shard's words start in each of the four sections of its owner's message."""
    first = tl.load(feature_shards + shard * layout.FEATURE_SHARD_FIELDS + layout.OWNER_START)
    end = tl.load(feature_shards + shard * layout.FEATURE_SHARD_FIELDS + layout.OWNER_END)
    earlier_requests = total_before(totals, layout.REQUESTS, shard_count, first)
    earlier_ids = total_before(totals, layout.IDS, shard_count, first)
    requests = total_before(totals, layout.REQUESTS, shard_count, shard) - earlier_requests
    ids = total_before(totals, layout.IDS, shard_count, shard) - earlier_ids
    owner_requests = total_before(totals, layout.REQUESTS, shard_count, end) - earlier_requests
    owner_ids = total_before(totals, layout.IDS, shard_count, end) - earlier_ids

    counts_start = first + earlier_requests + earlier_ids * (ID_WORDS + WEIGHT_WORDS)
    sizes_start = counts_start + end - first
    ids_start = sizes_start + owner_requests
    weights_start = ids_start + owner_ids * ID_WORDS
    return (
        counts_start + shard - first,
        sizes_start + requests,
        ids_start + ids * ID_WORDS,
        weights_start + ids,
    )


@triton.jit(do_not_specialize=["feature_count", "shard_count", "slot_count"])
def pack(
    features: tl.tensor,
    feature_count: tl.tensor,
    buckets: tl.tensor,
    feature_shards: tl.tensor,
    shard_count: tl.tensor,
    shard_numbers: tl.tensor,
    spans: tl.tensor,
    totals: tl.tensor,
    first_places: tl.tensor,
    slot_count: tl.tensor,
    slot_ids: tl.tensor,
    slot_weights: tl.tensor,
    slot_targets: tl.tensor,
    sorted_buckets: tl.tensor,
    by_bucket: tl.tensor,
    by_id: tl.tensor,
    opened: tl.tensor,
    message: tl.tensor,
    slot_requests: tl.tensor,
    first_terms: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    ID_WORDS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fill `message`, and what assembly.py needs. The grid covers slots, and feature shards.

    `slot_requests` has each slot's request within its bucket, or -1 if an earlier slot of its bag
    stands for it. `keys`, `sources` and `scales` list the places as the terms of row_sums.py, with
    a run for each request, and `first_terms` has the place at which each request's run starts.
    """
    WEIGHT_WORDS: tl.constexpr = 0 if slot_weights is None else 1
    lanes = lanes_of_program(LANES)
    is_shard = lanes < shard_count
    shard = tl.where(is_shard, lanes, 0)
    count_at, size_at, id_at, weight_at = _places_in_message(
        feature_shards, shard_count, totals, shard, ID_WORDS, WEIGHT_WORDS
    )
    requests = tl.load(totals + shard + 1) - tl.load(totals + shard)
    tl.store(message + count_at, requests.to(tl.int32), is_shard)

    feature, _, has_id = find_span(spans, feature_count, lanes)
    span = spans + feature * layout.SPAN_FIELDS
    fetched = has_id & (tl.load(span + layout.FETCHED) != 0)
    slot = tl.where(fetched, slot_at(by_id, lanes, fetched), slot_at(by_bucket, lanes, has_id))
    bucket = tl.load(sorted_buckets + lanes, has_id, other=0)
    entries = shard_numbers + tl.load(buckets + bucket * layout.BUCKET_FIELDS + layout.FIRST_ENTRY)
    first_place = tl.load(first_places + tl.load(entries))
    opened += tl.where(fetched, slot_count, 0)
    opened_so_far = tl.load(opened + lanes + 1, has_id, other=0)
    opens = opened_so_far > tl.load(opened + lanes, has_id, other=0)
    request = opened_so_far - 1 - tl.load(opened + first_place)
    size = last_at_most(opened, 1, slot_count + 1, opened_so_far) - lanes
    is_sent = opens | (has_id & ~fetched)
    place_of_id = tl.where(fetched, request, lanes - first_place)
    value = tl.load(slot_ids + slot, has_id, other=0)

    first_slot = tl.load(span + layout.FIRST_SLOT)
    key = tl.where(fetched, first_slot + opened_so_far - 1 - tl.load(opened + first_slot), lanes)
    tl.store(keys + lanes, key.to(tl.int32), lanes < slot_count)
    tl.store(sources + lanes, tl.load(slot_targets + slot, has_id, other=0), has_id)
    tl.store(slot_requests + slot, tl.where(opens | fetched, request, -1).to(tl.int32), has_id)
    if slot_weights is not None:
        weight = tl.load(slot_weights + slot, has_id, other=0.0)
        tl.store(scales + lanes, tl.where(fetched, weight, 1.0), has_id)
        weight_word = tl.where(fetched, 1.0, weight).to(tl.int32, bitcast=True)

    blocks = tl.load(features + feature * layout.FEATURE_FIELDS + layout.BLOCKS)
    blocks = tl.where(is_sent, blocks, 0)
    most_blocks = tl.max(blocks)
    block = tl.zeros([], tl.int64)
    while block < most_blocks:
        sent = block < blocks
        shard = tl.load(entries + block, sent, other=0)
        count_at, size_at, id_at, weight_at = _places_in_message(
            feature_shards, shard_count, totals, shard, ID_WORDS, WEIGHT_WORDS
        )
        size_word = tl.where(fetched, -size, size).to(tl.int32)
        tl.store(message + size_at + request, size_word, sent & opens)
        tl.store(first_terms + tl.load(totals + shard) + request, lanes.to(tl.int32), sent & opens)
        for word in tl.static_range(ID_WORDS):
            target = message + id_at + place_of_id * ID_WORDS + word
            tl.store(target, (value >> (32 * word)).to(tl.int32), sent)
        if slot_weights is not None:
            tl.store(message + weight_at + place_of_id, weight_word, sent)
        block += 1
