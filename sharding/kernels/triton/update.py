"""The program that sums a gradient by row, and applies the formula of settings.py."""

import triton
import triton.language as tl

from shardwright.sharding.kernels.triton.common import (
    LOWER_HALVES,
    MOMENTUM,
    ROW_SQUARES,
    SHARD_FIELDS,
    SQUARES,
    WEIGHTS,
    cells_of,
    floats_at,
    lanes_of_program,
    width_of,
)
from shardwright.sharding.kernels.triton.setting_fields import (
    DECAY,
    DECOUPLED_DECAY,
    EPS,
    EVERY_ROW,
    GRADIENT_SHARE,
    MOMENTUM_GAIN,
    MOMENTUM_KEPT,
    MOMENTUM_SHARE,
    RATE,
    SETTING_FIELDS,
    SQUARES_GAIN,
    SQUARES_KEPT,
)
from shardwright.sharding.kernels.triton.visit import (
    COUNTS,
    find_rows,
    gradient_of_rows,
    load_weights,
)


@triton.jit
def _setting(settings: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """[rows, 1], from pointers [rows] to each row's settings."""
    return tl.load(settings + FIELD)[:, None]


@triton.jit
def _state(
    address: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    in_row: tl.tensor,
    kept: tl.tensor,
    added: tl.tensor,
    BLEND: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """A state, which `BLEND` first sets to `kept * state + added`. It is 0 with no address."""
    mask = in_row & (address != 0)[:, None]
    cells = cells_of(address, offsets, columns, tl.float32, VECTOR)
    state = tl.load(cells, mask, other=0.0)
    if BLEND:
        state = tl.where(mask, kept * state + added, 0.0)
        tl.store(cells, state, mask)
    return state


@triton.jit
def _store_weights(
    shard: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    BF16: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    if BF16:
        bits = weights.to(tl.int32, bitcast=True)
        upper = cells_of(tl.load(shard + WEIGHTS), offsets, columns, tl.int16, VECTOR)
        lower = cells_of(tl.load(shard + LOWER_HALVES), offsets, columns, tl.int16, VECTOR)
        tl.store(upper, (bits >> 16).to(tl.int16), mask)
        tl.store(lower, bits.to(tl.int16), mask)
    else:
        cells = cells_of(tl.load(shard + WEIGHTS), offsets, columns, tl.float32, VECTOR)
        tl.store(cells, weights, mask)


@triton.jit(do_not_specialize=COUNTS)
def update_rows(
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
    whole_row_squares: tl.tensor,
    trust_ratios: tl.tensor,
    results: tl.tensor,
    MOVES_STATE: tl.constexpr,
    MOVES_WEIGHTS: tl.constexpr,
    ANY_MOMENTUM: tl.constexpr,
    ANY_SQUARES: tl.constexpr,
    ANY_ROW_SQUARES: tl.constexpr,
    BY_ROW: tl.constexpr,
    BF16: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A visit, as in visit.py. `COLUMNS` covers the widest shard.

    Shards that have part of each row are given `whole_row_squares` [lanes]. LAMB takes two
    launches, each of which fills `results` [lanes]. The first moves the state, and gives the
    squared norm of each row's direction. The second moves the weights by `trust_ratios` [shards],
    and gives the change of each row's squared norm.
    """
    lanes = lanes_of_program(ROWS)
    columns = tl.arange(0, COLUMNS)
    number, row, term, exists, touched = find_rows(
        shards, shard_count, keys, term_count, lanes, BY_ROW
    )
    shard = shards + number * SHARD_FIELDS
    settings = all_settings + number * SETTING_FIELDS
    moves = touched | (exists & (tl.load(settings + EVERY_ROW) != 0))
    width = width_of(shard, VECTOR)
    offsets = row * width
    in_row = moves[:, None] & (columns[None, :] < width[:, None])

    weights = load_weights(shard, offsets, columns, in_row, BF16, VECTOR)
    g = _setting(settings, DECAY) * weights
    if MOVES_STATE:
        g += gradient_of_rows(
            keys, sources, scales, term_count, base, piece_sums, stride,
            shard, row, term, touched, columns, VECTOR,
        )  # fmt: skip

    direction = _setting(settings, GRADIENT_SHARE) * g
    if ANY_MOMENTUM:
        address = tl.load(shard + MOMENTUM)
        kept = _setting(settings, MOMENTUM_KEPT)
        added = _setting(settings, MOMENTUM_GAIN) * g
        m = _state(address, offsets, columns, in_row, kept, added, MOVES_STATE, VECTOR)
        direction += _setting(settings, MOMENTUM_SHARE) * m
    divisor = _setting(settings, EPS)
    if ANY_ROW_SQUARES:
        address = tl.load(shard + ROW_SQUARES)
        has_state = moves & (address != 0)
        squares = (
            tl.sum(g * g, 1) if whole_row_squares is None else tl.load(whole_row_squares + lanes)
        )
        state = tl.load(floats_at(address) + row, has_state, other=0.0)
        state = tl.where(has_state, state + tl.load(settings + SQUARES_GAIN) * squares, 0.0)
        tl.debug_barrier()  # all threads of the row read the state, and one of them writes it
        tl.store(floats_at(address) + row, state, has_state)
        divisor += tl.sqrt_rn(state)[:, None]
    if ANY_SQUARES:
        address = tl.load(shard + SQUARES)
        kept = _setting(settings, SQUARES_KEPT)
        added = _setting(settings, SQUARES_GAIN) * g * g
        v = _state(address, offsets, columns, in_row, kept, added, MOVES_STATE, VECTOR)
        divisor = divisor + tl.sqrt_rn(v)
    direction = direction / divisor + _setting(settings, DECOUPLED_DECAY) * weights
    direction = tl.where(in_row, direction, 0.0)  # with an eps of 0, the rest is 0 / 0

    if MOVES_WEIGHTS:
        rate = _setting(settings, RATE)
        if trust_ratios is not None:
            rate *= tl.load(trust_ratios + number)[:, None]
        moved = weights - rate * direction
        _store_weights(shard, offsets, columns, in_row, moved, BF16, VECTOR)
        if results is not None:
            tl.store(results + lanes, tl.sum((moved - weights) * (moved + weights), 1))
    else:
        tl.store(results + lanes, tl.sum(direction * direction, 1))
