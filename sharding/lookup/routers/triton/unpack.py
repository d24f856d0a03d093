"""The programs that turn all ranks' messages of ids into bags.

Messages list requests rank after rank, and `Bags` lists them feature shard after feature shard. A
*cell* is what one rank asks of one feature shard.
"""

import triton
import triton.language as tl

from shardwright.sharding.kernels.triton.common import lanes_of_program, last_at_most

# A sender: where the sections of its message start, with -1 for no weights, and the requests and
# ids of the ranks before it.
COUNTS_AT, SIZES_AT, IDS_AT, WEIGHTS_AT, REQUESTS_BEFORE, IDS_BEFORE = map(tl.constexpr, range(6))
SENDER_FIELDS = tl.constexpr(6)


@triton.jit(do_not_specialize=["ranks", "shard_count"])
def count_cells(
    message: tl.tensor,
    senders: tl.tensor,
    ranks: tl.tensor,
    widths: tl.tensor,
    shard_count: tl.tensor,
    sizes: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Fill `sizes`: a 0, the cells' requests by shard, the same by rank, and values by rank."""
    cells = lanes_of_program(LANES)
    cell_count = ranks * shard_count
    exists = cells < cell_count
    rank = cells // shard_count
    shard = cells % shard_count
    counts_at = tl.load(senders + rank * SENDER_FIELDS + COUNTS_AT, exists, other=0)
    requests = tl.load(message + counts_at + shard, exists, other=0).to(tl.int64)
    tl.store(sizes + cells, 0, cells == 0)
    tl.store(sizes + 1 + shard * ranks + rank, requests, exists)
    tl.store(sizes + 1 + cell_count + cells, requests, exists)
    tl.store(sizes + 1 + 2 * cell_count + cells, requests * tl.load(widths + shard), exists)


@triton.jit(do_not_specialize=["ranks", "shard_count", "start_count", "bag_count"])
def list_bags(
    message: tl.tensor,
    senders: tl.tensor,
    ranks: tl.tensor,
    widths: tl.tensor,
    shard_count: tl.tensor,
    totals: tl.tensor,
    local_starts: tl.tensor,
    start_count: tl.tensor,
    bag_count: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    bag_requests: tl.tensor,
    lengths: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Fill `starts` and `positions` of `Bags`, and each bag's number among the requests by rank.

    `totals` is the running sum of `sizes`. `lengths` gets a 0, each bag's, and each request's.
    """
    bags = lanes_of_program(LANES)
    is_start = bags < start_count
    first_cell = tl.load(local_starts + bags, is_start, other=0) * ranks
    tl.store(starts + bags, tl.load(totals + first_cell), is_start)

    exists = bags < bag_count
    cell_count = ranks * shard_count
    cell = last_at_most(totals, 1, cell_count, bags)
    place = bags - tl.load(totals + cell)
    shard = cell // ranks
    rank = cell % ranks
    by_rank = totals + cell_count + rank * shard_count + shard
    request = tl.load(by_rank) - tl.load(totals + cell_count) + place
    first_value = tl.load(by_rank + cell_count) - tl.load(totals + 2 * cell_count)
    sender = senders + rank * SENDER_FIELDS
    size_at = tl.load(sender + SIZES_AT) + request - tl.load(sender + REQUESTS_BEFORE)
    length = tl.maximum(tl.load(message + size_at, exists, other=0), 1).to(tl.int64)

    tl.store(positions + bags, first_value + place * tl.load(widths + shard), exists)
    tl.store(bag_requests + bags, request, exists)
    tl.store(lengths + bags, 0, bags == 0)
    tl.store(lengths + 1 + bags, length, exists)
    tl.store(lengths + 1 + bag_count + request, length, exists)


@triton.jit(do_not_specialize=["ranks", "bag_count", "id_count"])
def list_ids(
    message: tl.tensor,
    senders: tl.tensor,
    ranks: tl.tensor,
    bag_requests: tl.tensor,
    offsets: tl.tensor,
    bag_count: tl.tensor,
    id_count: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    occurrences: tl.tensor,
    ID_WORDS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fill the last three fields of `Bags`. `offsets` is the running sum of `lengths`."""
    lanes = lanes_of_program(LANES)
    exists = lanes < id_count
    bag = last_at_most(offsets, 1, bag_count, lanes)
    request = tl.load(bag_requests + bag)
    sender = (
        senders
        + last_at_most(senders + REQUESTS_BEFORE, SENDER_FIELDS, ranks, request) * SENDER_FIELDS
    )
    first = tl.load(offsets + bag_count + request) - id_count - tl.load(sender + IDS_BEFORE)
    place = first + lanes - tl.load(offsets + bag)  # among its sender's ids

    words = message + tl.load(sender + IDS_AT) + place * ID_WORDS
    value = tl.load(words, exists, other=0).to(tl.int64)
    if ID_WORDS == 2:
        upper = tl.load(words + 1, exists, other=0).to(tl.int64)
        value = (upper << 32) | (value & 0xFFFFFFFF)
    tl.store(ids + lanes, value, exists)
    if weights is not None:
        weights_at = tl.load(sender + WEIGHTS_AT)
        word = tl.load(message + weights_at + place, exists & (weights_at >= 0), other=0)
        weight = tl.where(weights_at >= 0, word.to(tl.float32, bitcast=True), 1.0)
        tl.store(weights + lanes, weight, exists)
    if occurrences is not None:
        size_at = tl.load(sender + SIZES_AT) + request - tl.load(sender + REQUESTS_BEFORE)
        tl.store(
            occurrences + lanes, tl.maximum(-tl.load(message + size_at), 1).to(tl.int64), exists
        )
