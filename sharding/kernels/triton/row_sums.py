"""Programs that sum a gradient by row, with no atomics and so in the same order every time.

A *term* is one id of one bag. Terms are sorted by their *key*, the id's row among the rows of all
shards, so each row has a *run* of them. One lane walks each run. So that a hot row's walk stays
short, the sorted terms are first cut into pieces of `PIECE` and of `PIECE**2`, and each piece that
lies within one run is summed by a program of its own.
"""

import triton
import triton.language as tl

from shardwright.sharding.kernels.triton.common import (
    FIRST_ROW,
    SHARD_FIELDS,
    cells_at,
    last_at_most,
    width_of,
)

PIECE = tl.constexpr(32)


@triton.jit(do_not_specialize=["shard_count", "bag_count", "first_id", "term_count"])
def list_terms(
    shards: tl.tensor,
    shard_count: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    bag_positions: tl.tensor,
    bag_count: tl.tensor,
    ids: tl.tensor,
    first_id: tl.tensor,
    term_count: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    TERMS: tl.constexpr,
) -> None:
    """Fill `keys` and `positions` [term_count] for the ids from `first_id` on. See `Bags`."""
    terms = tl.program_id(0).to(tl.int64) * TERMS + tl.arange(0, TERMS)
    exists = terms < term_count
    bags = last_at_most(offsets, 1, bag_count, first_id + terms)
    shard = shards + last_at_most(starts, 1, shard_count, bags) * SHARD_FIELDS
    rows = tl.load(shard + FIRST_ROW) + tl.load(ids + first_id + terms, exists, other=0)
    tl.store(keys + terms, rows.to(keys.dtype.element_ty), exists)
    tl.store(positions + terms, tl.load(bag_positions + bags), exists)


@triton.jit
def shard_of(shards: tl.tensor, shard_count: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """The number of each key's shard."""
    return last_at_most(shards + FIRST_ROW, SHARD_FIELDS, shard_count, keys)


@triton.jit(do_not_specialize=["shard_count", "stride"])
def sum_pieces(
    shards: tl.tensor,
    shard_count: tl.tensor,
    keys: tl.tensor,
    source: tl.tensor,
    positions: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    stride: tl.tensor,
    TERMS: tl.constexpr,
    VECTOR: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write to `sums` [pieces, stride] the sum of each piece of `TERMS` terms that has one key.

    The grid is (pieces, tiles of columns). With `positions`, `source` is the message of gradients.
    Without, it has the sums of the pieces of the next smaller size.
    """
    piece = tl.program_id(0).to(tl.int64)
    key = tl.load(keys + piece * TERMS)
    if key == tl.load(keys + piece * TERMS + TERMS - 1):
        width = width_of(shards + shard_of(shards, shard_count, key) * SHARD_FIELDS, VECTOR)
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        members = piece * PIECE + tl.arange(0, PIECE)
        starts = members * stride if positions is None else tl.load(positions + members)
        values = tl.load(cells_at(source, starts, columns, VECTOR), (columns < width)[None, :], 0.0)
        if scales is not None:
            values *= tl.load(scales + members)[:, None]
        target = sums + piece * (stride // VECTOR * VECTOR) + columns
        tl.store(target, tl.sum(values, 0), columns < width)


@triton.jit
def run_heads(keys: tl.tensor, term_count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """This program's terms [ROWS], their keys, and which of them are the first of a run."""
    terms = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = terms < term_count
    key = tl.load(keys + terms, exists, other=0)
    return terms, key, exists & (tl.load(keys + terms - 1, exists & (terms > 0), other=-1) != key)


@triton.jit
def _run_covers(
    keys: tl.tensor,
    term_count: tl.tensor,
    key: tl.tensor,
    term: tl.tensor,
    active: tl.tensor,
    TERMS: tl.constexpr,
) -> tl.tensor:
    """Whether a piece of `TERMS` starts at `term`, and lies within the run of `key`."""
    whole = active & (term % TERMS == 0) & (term + TERMS <= term_count)
    return tl.load(keys + term + TERMS - 1, whole, other=-1) == key


@triton.jit
def sum_runs(
    keys: tl.tensor,
    positions: tl.tensor,
    scales: tl.tensor,
    term_count: tl.tensor,
    gradient: tl.tensor,
    piece_sums: tl.tensor,
    stride: tl.tensor,
    term: tl.tensor,
    key: tl.tensor,
    active: tl.tensor,
    columns: tl.tensor,
    in_row: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """[rows, columns]: the sum of the run that starts at each `active` one of `term` [rows].

    `piece_sums` [pieces, stride] has those of the small pieces, and then those of the large ones.
    """
    sums = tl.zeros(in_row.shape, tl.float32)
    while tl.max(active.to(tl.int32)) > 0:
        large = _run_covers(keys, term_count, key, term, active, PIECE * PIECE)
        in_piece = _run_covers(keys, term_count, key, term, active, PIECE)
        alone = active & ~in_piece

        starts = tl.load(positions + term, alone, other=0)
        values = tl.load(cells_at(gradient, starts, columns, VECTOR), alone[:, None] & in_row, 0.0)
        if scales is not None:
            values *= tl.load(scales + term, alone, other=0.0)[:, None]
        piece = tl.where(large, term_count // PIECE + term // (PIECE * PIECE), term // PIECE)
        cells = cells_at(piece_sums, piece * stride, columns, VECTOR)
        sums += values + tl.load(cells, in_piece[:, None] & in_row, 0.0)

        term += tl.where(large, PIECE * PIECE, tl.where(in_piece, PIECE, 1))
        active = tl.load(keys + term, active & (term < term_count), other=-1) == key
    return sums


@triton.jit(do_not_specialize=["term_count", "stride", "width"])
def store_row_sums(
    keys: tl.tensor,
    positions: tl.tensor,
    scales: tl.tensor,
    term_count: tl.tensor,
    gradient: tl.tensor,
    piece_sums: tl.tensor,
    stride: tl.tensor,
    run_numbers: tl.tensor,
    width: tl.tensor,
    row_sums: tl.tensor,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill `row_sums` [runs, width] for one shard. `run_numbers` has each term's run."""
    term, key, is_head = run_heads(keys, term_count, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    in_row = is_head[:, None] & (columns < width // VECTOR * VECTOR)[None, :]
    sums = sum_runs(
        keys, positions, scales, term_count, gradient, piece_sums, stride,
        term, key, is_head, columns, in_row, VECTOR,
    )  # fmt: skip
    starts = tl.load(run_numbers + term, is_head, other=0) * width
    tl.store(cells_at(row_sums, starts, columns, VECTOR), sums, in_row)
