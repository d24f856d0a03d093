"""The program that sums a gradient by row and applies it.

SGD, Adagrad, row-wise Adagrad and Adam are one formula, with the settings of `Settings`:

    g = gradient + decay * w
    m = momentum * m + momentum_gain * g        where there is such a state
    v = squares_kept * v + squares_gain * g**2  likewise; row-wise, with the row's mean of g**2
    w = weight_kept * w - rate * (gradient_share * g + momentum_share * m) / (sqrt(v) + eps)
"""

from typing import NamedTuple

import triton
import triton.language as tl

from shardwright.sharding.kernels.triton.common import (
    FIRST_ROW,
    LOWER_HALVES,
    MOMENTUM,
    ROW_SQUARES,
    SHARD_FIELDS,
    SQUARES,
    WEIGHTS,
    cells_of,
    load_bf16_bits,
    width_of,
)
from shardwright.sharding.kernels.triton.row_sums import run_heads, shard_of, sum_runs


class Settings(NamedTuple):
    """One shard's row of the program's `settings`. Without a state v, the divisor is `eps`."""

    moves: float  # 0 leaves the shard as it is
    rate: float = 0
    eps: float = 1
    decay: float = 0
    weight_kept: float = 1
    momentum: float = 0
    momentum_gain: float = 0
    gradient_share: float = 1
    momentum_share: float = 0
    squares_kept: float = 1
    squares_gain: float = 1


_FIELDS = tl.constexpr(len(Settings._fields))
(
    _MOVES,
    _RATE,
    _EPS,
    _DECAY,
    _WEIGHT_KEPT,
    _MOMENTUM,
    _MOMENTUM_GAIN,
    _GRADIENT_SHARE,
    _MOMENTUM_SHARE,
    _SQUARES_KEPT,
    _SQUARES_GAIN,
) = map(tl.constexpr, range(len(Settings._fields)))


@triton.jit
def _setting(settings: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """[rows, 1], from pointers [rows] to each row's settings."""
    return tl.load(settings + FIELD)[:, None]


@triton.jit
def _blend_state(
    address: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    in_row: tl.tensor,
    kept: tl.tensor,
    added: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Set a state to `kept * state + added`, and return it. It is 0 in rows with no address."""
    mask = in_row & (address != 0)[:, None]
    cells = cells_of(address, offsets, columns, tl.float32, VECTOR)
    state = tl.where(mask, kept * tl.load(cells, mask, other=0.0) + added, 0.0)
    tl.store(cells, state, mask)
    return state


@triton.jit(do_not_specialize=["shard_count", "term_count", "stride"])
def update_rows(
    shards: tl.tensor,
    all_settings: tl.tensor,
    shard_count: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    scales: tl.tensor,
    term_count: tl.tensor,
    gradient: tl.tensor,
    piece_sums: tl.tensor,
    stride: tl.tensor,
    BF16: tl.constexpr,
    ANY_MOMENTUM: tl.constexpr,
    ANY_SQUARES: tl.constexpr,
    ANY_ROW_SQUARES: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is tiles of sorted terms: see row_sums.py. `COLUMNS` covers the widest shard."""
    term, key, is_head = run_heads(keys, term_count, ROWS)
    number = shard_of(shards, shard_count, key)
    shard = shards + number * SHARD_FIELDS
    settings = all_settings + number * _FIELDS
    moves = is_head & (tl.load(settings + _MOVES) != 0)
    width = width_of(shard, VECTOR)
    row = key - tl.load(shard + FIRST_ROW)
    offsets = row * width
    columns = tl.arange(0, COLUMNS)
    in_row = moves[:, None] & (columns[None, :] < width[:, None])

    if BF16:
        upper_cells = cells_of(tl.load(shard + WEIGHTS), offsets, columns, tl.int16, VECTOR)
        lower_cells = cells_of(tl.load(shard + LOWER_HALVES), offsets, columns, tl.int16, VECTOR)
        lower_bits = tl.load(lower_cells, in_row, other=0).to(tl.int32) & 0xFFFF
        weights = (load_bf16_bits(upper_cells, in_row) | lower_bits).to(tl.float32, bitcast=True)
    else:
        cells = cells_of(tl.load(shard + WEIGHTS), offsets, columns, tl.float32, VECTOR)
        weights = tl.load(cells, in_row, other=0.0)
    g = sum_runs(
        keys, positions, scales, term_count, gradient, piece_sums, stride,
        term, key, moves, columns, in_row, VECTOR,
    )  # fmt: skip
    g += _setting(settings, _DECAY) * weights

    direction = _setting(settings, _GRADIENT_SHARE) * g
    if ANY_MOMENTUM:
        kept = _setting(settings, _MOMENTUM)
        added = _setting(settings, _MOMENTUM_GAIN) * g
        m = _blend_state(tl.load(shard + MOMENTUM), offsets, columns, in_row, kept, added, VECTOR)
        direction += _setting(settings, _MOMENTUM_SHARE) * m
    divisor = _setting(settings, _EPS)
    if ANY_ROW_SQUARES:
        address = tl.load(shard + ROW_SQUARES)
        has_state = moves & (address != 0)
        cell = address.to(tl.pointer_type(tl.float32)) + row
        mean_square = tl.div_rn(tl.sum(g * g, 1), width.to(tl.float32))
        row_squares = tl.where(has_state, tl.load(cell, has_state, other=0.0) + mean_square, 0.0)
        tl.debug_barrier()  # all threads of the row read the state, and one of them writes it
        tl.store(cell, row_squares, has_state)
        divisor += tl.sqrt_rn(row_squares)[:, None]
    if ANY_SQUARES:
        kept = _setting(settings, _SQUARES_KEPT)
        added = _setting(settings, _SQUARES_GAIN) * g * g
        v = _blend_state(tl.load(shard + SQUARES), offsets, columns, in_row, kept, added, VECTOR)
        divisor = divisor + tl.sqrt_rn(v)
    weights *= _setting(settings, _WEIGHT_KEPT)
    weights -= _setting(settings, _RATE) * direction / divisor

    if BF16:
        bits = weights.to(tl.int32, bitcast=True)
        tl.store(upper_cells, (bits >> 16).to(tl.int16), in_row)
        tl.store(lower_cells, bits.to(tl.int16), in_row)
    else:
        tl.store(cells, weights, in_row)
