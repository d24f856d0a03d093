"""Programs that visit each row that has a gradient, in any number of shards.

All start with the same arguments: the table of shards, and the `Runs` of terms.py. A launch has a
lane for each sorted term, and the first term of a run stands for its row. With `BY_ROW` it has a
lane for each row of the shards instead. Without `keys`, the gradients are in dense buffers.
"""

import triton
import triton.language as tl

from shardwright.sharding.kernels.triton.common import (
    DENSE_SUMS,
    FACTOR,
    FIRST_KEY,
    FIRST_LANE,
    HEIGHT,
    LOWER_HALVES,
    SHARD_FIELDS,
    TOUCHED,
    WEIGHTS,
    cells_at,
    cells_of,
    count_at_most,
    floats_at,
    lanes_of_program,
    last_at_most,
    load_bf16_bits,
    width_of,
)
from shardwright.sharding.kernels.triton.row_sums import find_shard, sum_runs
from shardwright.sharding.kernels.triton.setting_fields import DECAY, EVERY_ROW, SETTING_FIELDS

COUNTS = ["shard_count", "term_count", "base", "stride"]  # a new value must not compile again
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def find_rows(
    shards: tl.tensor,
    shard_count: tl.tensor,
    keys: tl.tensor,
    term_count: tl.tensor,
    lanes: tl.tensor,
    BY_ROW: tl.constexpr,
) -> tl.tensor:
    """Each lane's shard number, row and first term, and whether it has a row, and a gradient."""
    term = lanes
    if BY_ROW:
        number = last_at_most(shards + FIRST_LANE, SHARD_FIELDS, shard_count, lanes)
        shard = shards + number * SHARD_FIELDS
        row = lanes - tl.load(shard + FIRST_LANE)
        exists = row < tl.load(shard + HEIGHT)
        if keys is None:
            touched = tl.load(floats_at(tl.load(shard + TOUCHED)) + row, exists, other=0.0) != 0
        else:
            key = tl.load(shard + FIRST_KEY) + row
            term = count_at_most(keys, term_count, key - 1)
            touched = tl.load(keys + term, exists & (term < term_count), other=-1) == key
    else:
        in_range = lanes < term_count
        key = tl.load(keys + lanes, in_range, other=-1)
        number, row, in_shard = find_shard(shards, SHARD_FIELDS, shard_count, key)
        exists = in_shard & (tl.load(keys + lanes - 1, in_range & (lanes > 0), other=-1) != key)
        touched = exists
    return number, row, term, exists, touched


@triton.jit
def gradient_of_rows(
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    term_count: tl.tensor,
    base: tl.tensor,
    piece_sums: tl.tensor,
    stride: tl.tensor,
    shard: tl.tensor,
    row: tl.tensor,
    term: tl.tensor,
    touched: tl.tensor,
    columns: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """[rows, columns], times the shard's factor. It is 0 past a row's width, and if untouched."""
    width = width_of(shard, VECTOR)
    mask = touched[:, None] & (columns[None, :] < width[:, None])
    if keys is None:
        cells = cells_of(tl.load(shard + DENSE_SUMS), row * width, columns, tl.float32, VECTOR)
        sums = tl.load(cells, mask, other=0.0)
    else:
        sums = sum_runs(
            keys, sources, scales, term_count, base, piece_sums, stride,
            term, touched, 0, columns, mask, VECTOR,
        )  # fmt: skip
    address = tl.load(shard + FACTOR)
    return tl.where(mask, sums * tl.load(floats_at(address), address != 0, other=1.0)[:, None], 0.0)


@triton.jit
def load_weights(
    shard: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    BF16: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """[rows, columns], at full precision."""
    if BF16:
        upper = cells_of(tl.load(shard + WEIGHTS), offsets, columns, tl.int16, VECTOR)
        lower = cells_of(tl.load(shard + LOWER_HALVES), offsets, columns, tl.int16, VECTOR)
        lower_bits = tl.load(lower, mask, other=0).to(tl.int32) & 0xFFFF
        weights = (load_bf16_bits(upper, mask) | lower_bits).to(tl.float32, bitcast=True)
    else:
        cells = cells_of(tl.load(shard + WEIGHTS), offsets, columns, tl.float32, VECTOR)
        weights = tl.load(cells, mask, other=0.0)
    return weights


@triton.jit(do_not_specialize=COUNTS)
def measure_rows(
    shards: tl.tensor,
    shard_count: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    term_count: tl.tensor,
    base: tl.tensor,
    piece_sums: tl.tensor,
    stride: tl.tensor,
    all_settings: tl.tensor,
    results: tl.tensor,
    ORDER: tl.constexpr,
    UNVISITED: tl.constexpr,
    BY_ROW: tl.constexpr,
    BF16: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Give each lane the sum of `|gradient| ** ORDER` over its row, or the largest magnitude.

    With `all_settings`, it is the gradient that the step applies: with decay, in the rows it moves.
    """
    lanes = lanes_of_program(ROWS)
    columns = tl.arange(0, COLUMNS)
    number, row, term, exists, visited = find_rows(
        shards, shard_count, keys, term_count, lanes, BY_ROW
    )
    shard = shards + number * SHARD_FIELDS
    g = gradient_of_rows(
        keys, sources, scales, term_count, base, piece_sums, stride,
        shard, row, term, visited, columns, VECTOR,
    )  # fmt: skip
    if all_settings is not None:
        settings = all_settings + number * SETTING_FIELDS
        visited |= exists & (tl.load(settings + EVERY_ROW) != 0)
        width = width_of(shard, VECTOR)
        in_row = visited[:, None] & (columns[None, :] < width[:, None])
        weights = load_weights(shard, row * width, columns, in_row, BF16, VECTOR)
        g += tl.load(settings + DECAY)[:, None] * weights
    if ORDER == INFINITY:
        result = tl.max(tl.where(g == g, tl.abs(g), INFINITY), 1)  # a maximum may drop a NaN
    elif ORDER == 2:
        result = tl.sum(g * g, 1)
    elif ORDER == 1:
        result = tl.sum(tl.abs(g), 1)
    else:
        powers = tl.exp2(tl.log2(tl.where(g == 0, 1.0, tl.abs(g))) * ORDER)
        result = tl.sum(tl.where(g == 0, 0.0, powers), 1)
    tl.store(results + lanes, tl.where(visited, result, UNVISITED))


@triton.jit(do_not_specialize=COUNTS)
def store_rows(
    shards: tl.tensor,
    shard_count: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    term_count: tl.tensor,
    base: tl.tensor,
    piece_sums: tl.tensor,
    stride: tl.tensor,
    places: tl.tensor,
    row_sums: tl.tensor,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add each run's sum to its shard's dense buffer, or write it to its row of `row_sums`.

    The grid is (tiles of terms, tiles of columns). `places` [terms] has those rows.
    """
    lanes = lanes_of_program(ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    number, row, term, _, touched = find_rows(shards, shard_count, keys, term_count, lanes, False)
    shard = shards + number * SHARD_FIELDS
    g = gradient_of_rows(
        keys, sources, scales, term_count, base, piece_sums, stride,
        shard, row, term, touched, columns, VECTOR,
    )  # fmt: skip
    width = width_of(shard, VECTOR)
    in_row = touched[:, None] & (columns[None, :] < width[:, None])
    if places is None:
        cells = cells_of(tl.load(shard + DENSE_SUMS), row * width, columns, tl.float32, VECTOR)
        tl.store(cells, tl.load(cells, in_row, other=0.0) + g, in_row)
        tl.store(floats_at(tl.load(shard + TOUCHED)) + row, 1.0, touched)
    else:
        starts = tl.load(places + lanes, touched, other=0) * width
        tl.store(cells_at(row_sums, starts, columns, VECTOR), g, in_row)


@triton.jit
def reduce_spans(
    values: tl.tensor,
    spans: tl.tensor,
    results: tl.tensor,
    LARGEST: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fill `results` [spans, parts], in fp64, with the sum or the largest of each part of a span.

    The grid has that shape. `spans` [spans, 2] says where each starts and ends in `values`.
    """
    start = tl.load(spans + 2 * tl.program_id(0)) + tl.program_id(1) * LANES
    end = tl.load(spans + 2 * tl.program_id(0) + 1)
    totals = tl.zeros([LANES], tl.float64)
    while start < end:
        lanes = start + tl.arange(0, LANES)
        block = tl.load(values + lanes, lanes < end, other=0.0).to(tl.float64)
        totals = tl.maximum(totals, block) if LARGEST else totals + block
        start += tl.num_programs(1) * LANES
    total = tl.max(totals) if LARGEST else tl.sum(totals)
    tl.store(results + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), total)
