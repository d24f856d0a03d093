"""The programs that turn the owners' vectors into the output, and its gradient into theirs."""

import triton
import triton.language as tl

from shardwright.sharding.kernels.triton.common import cells_at, lanes_of_program, last_at_most
from shardwright.sharding.kernels.triton.row_sums import sum_runs
from shardwright.sharding.lookup.routers.triton import layout
from shardwright.sharding.lookup.routers.triton.bucketize import find_span
from shardwright.sharding.lookup.routers.triton.layout import start_of_bag, total_before


@triton.jit
def _block_of(feature_shards: tl.tensor, shard: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """A feature shard's first column in its table, and its width."""
    fields = feature_shards + shard * layout.FEATURE_SHARD_FIELDS
    column = tl.load(fields + layout.BLOCK_COLUMN)
    return column, tl.load(fields + layout.BLOCK_WIDTH) // VECTOR * VECTOR


@triton.jit
def _shard_of_slots(
    buckets: tl.tensor,
    shard_numbers: tl.tensor,
    slot_buckets: tl.tensor,
    slots: tl.tensor,
    block: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    bucket = tl.load(slot_buckets + slots, mask, other=0)
    entry = tl.load(buckets + bucket * layout.BUCKET_FIELDS + layout.FIRST_ENTRY) + block
    return tl.load(shard_numbers + entry, mask, other=0)


@triton.jit(
    do_not_specialize=["feature_count", "shard_count", "samples", "output_width", "bag_count"]
)
def assemble(
    features: tl.tensor,
    feature_count: tl.tensor,
    buckets: tl.tensor,
    feature_shards: tl.tensor,
    shard_count: tl.tensor,
    shard_numbers: tl.tensor,
    spans: tl.tensor,
    totals: tl.tensor,
    slot_buckets: tl.tensor,
    slot_requests: tl.tensor,
    slot_weights: tl.tensor,
    ends: tl.tensor,
    samples: tl.tensor,
    output_width: tl.tensor,
    bag_count: tl.tensor,
    message: tl.tensor,
    output: tl.tensor,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (tiles of bags, tiles of a block's columns). Without `ends`, a slot is a bag."""
    bags = lanes_of_program(ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    exists = bags < bag_count
    if ends is None:
        feature, place, _ = find_span(spans, feature_count, bags)
        span = spans + feature * layout.SPAN_FIELDS
        first_slot = bags
        length = exists.to(tl.int64)
        target = tl.load(span + layout.FIRST_VALUE) + place * tl.load(span + layout.SPAN_DIM)
    else:
        feature = tl.where(exists, bags // samples, 0)
        span = spans + feature * layout.SPAN_FIELDS
        bag = tl.load(span + layout.FIRST_BAG) + bags % samples
        first_id = start_of_bag(ends, bag, exists)
        first_slot = tl.load(span + layout.FIRST_SLOT) + first_id - tl.load(span + layout.FIRST_ID)
        length = tl.load(ends + bag, exists, other=0) - first_id
        column = tl.load(features + feature * layout.FEATURE_FIELDS + layout.COLUMN)
        target = bags % samples * output_width + column
    fields = features + feature * layout.FEATURE_FIELDS
    fetched = tl.load(span + layout.FETCHED) != 0
    # In a table of one stripe a bag has one part, for which its first slot stands.
    striped = tl.load(fields + layout.STRIPES) > 1
    length = tl.where(fetched | striped, length, tl.minimum(length, 1))
    longest = tl.max(length)

    blocks = tl.where(exists, tl.load(fields + layout.BLOCKS), 0)
    most_blocks = tl.max(blocks)
    block = tl.zeros([], tl.int64)
    while block < most_blocks:
        has_block = block < blocks
        top_shard = tl.load(
            shard_numbers + tl.load(fields + layout.FIRST_SHARD) + block, has_block, other=0
        )
        first_column, width = _block_of(feature_shards, top_shard, VECTOR)
        in_row = has_block[:, None] & (columns[None, :] < width[:, None])
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        done = tl.zeros([], tl.int64)
        while done < longest:
            slots = first_slot + done
            request = tl.load(slot_requests + slots, has_block & (done < length), other=-1)
            is_term = request >= 0
            shard = _shard_of_slots(buckets, shard_numbers, slot_buckets, slots, block, is_term)
            start = total_before(totals, layout.VALUES, shard_count, shard) + request * width
            cells = cells_at(message, start, columns, VECTOR)
            vectors = tl.load(cells, is_term[:, None] & in_row, other=0.0)
            if slot_weights is not None:
                vectors *= tl.load(slot_weights + slots, is_term & fetched, other=1.0)[:, None]
            sums += vectors
            done += 1
        tl.store(cells_at(output, target + first_column, columns, VECTOR), sums, in_row)
        block += 1


@triton.jit(do_not_specialize=["shard_count", "request_count", "term_count", "base", "stride"])
def scatter_gradient(
    feature_shards: tl.tensor,
    shard_count: tl.tensor,
    totals: tl.tensor,
    first_terms: tl.tensor,
    request_count: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    term_count: tl.tensor,
    base: tl.tensor,
    piece_sums: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    message: tl.tensor,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum each request's run. The grid is (tiles of requests, tiles of a block's columns)."""
    requests = lanes_of_program(ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    shard = last_at_most(totals, 1, shard_count, requests)
    first_column, width = _block_of(feature_shards, shard, VECTOR)
    active = (requests < request_count) & (tl.program_id(1) * COLUMNS < width)
    in_row = active[:, None] & (columns[None, :] < width[:, None])
    term = tl.load(first_terms + requests, active, other=0).to(tl.int64)
    sums = sum_runs(
        keys, sources, scales, term_count, base, piece_sums, stride,
        term, active, first_column, columns, in_row, VECTOR,
    )  # fmt: skip
    place = requests - tl.load(totals + shard)
    start = total_before(totals, layout.VALUES, shard_count, shard) + place * width
    tl.store(cells_at(message, start, columns, VECTOR), sums * scale, in_row)


@triton.jit(do_not_specialize=["feature_count", "shard_count", "id_count", "widest"])
def weights_gradient(
    features: tl.tensor,
    feature_count: tl.tensor,
    buckets: tl.tensor,
    feature_shards: tl.tensor,
    shard_count: tl.tensor,
    shard_numbers: tl.tensor,
    spans: tl.tensor,
    totals: tl.tensor,
    slot_buckets: tl.tensor,
    slot_requests: tl.tensor,
    slot_targets: tl.tensor,
    earlier_readers: tl.tensor,
    id_count: tl.tensor,
    widest: tl.tensor,
    message: tl.tensor,
    gradient: tl.tensor,
    products: tl.tensor,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The dot product of each slot's fetched row and its bag's gradient. The grid covers slots.

    `products` is [the features that read one key, id_count].
    """
    slots = lanes_of_program(ROWS)
    feature, place, has_id = find_span(spans, feature_count, slots)
    request = tl.load(slot_requests + slots, has_id, other=0)
    target = tl.load(slot_targets + slots, has_id, other=0)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    blocks = tl.load(features + feature * layout.FEATURE_FIELDS + layout.BLOCKS, has_id, other=0)
    most_blocks = tl.max(blocks)
    block = tl.zeros([], tl.int64)
    while block < most_blocks:
        has_block = block < blocks
        shard = _shard_of_slots(buckets, shard_numbers, slot_buckets, slots, block, has_block)
        first_column, width = _block_of(feature_shards, shard, VECTOR)
        start = total_before(totals, layout.VALUES, shard_count, shard) + request * width
        tile = 0
        while tile * COLUMNS < widest:
            columns = tile * COLUMNS + tl.arange(0, COLUMNS)
            in_row = has_block[:, None] & (columns[None, :] < width[:, None])
            rows = tl.load(cells_at(message, start, columns, VECTOR), in_row, other=0.0)
            cells = cells_at(gradient, target + first_column, columns, VECTOR)
            sums += rows * tl.load(cells, in_row, other=0.0)
            tile += 1
        block += 1
    origin = tl.load(spans + feature * layout.SPAN_FIELDS + layout.FIRST_ID) + place
    reader = tl.load(earlier_readers + feature)
    tl.store(products + reader * id_count + origin, tl.sum(sums, 1), has_id)
