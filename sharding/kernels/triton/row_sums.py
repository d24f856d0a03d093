"""Programs that sum a gradient by row, with no atomics and so in the same order every time.

A *term* is one id of one bag. Terms are sorted by their row's key, so each row has a *run* of
them. One lane walks each run. So that a hot row's walk stays short, the sorted terms are first cut
into pieces of `PIECE` and of `PIECE**2`, and each piece that lies within one run is summed by a
program of its own.

A term's *source* is where its vector starts, in fp32 values from the address `4 * base`. So the
terms of one launch can lie in several messages.
"""

import triton
import triton.language as tl

from shardwright.sharding.kernels.triton.common import (
    FIRST_KEY,
    HEIGHT,
    cells_at,
    cells_of,
    lanes_of_program,
    last_at_most,
    width_of,
)

PIECE = tl.constexpr(32)


@triton.jit(do_not_specialize=["shard_count", "bag_count", "id_count", "base", "first", "no_key"])
def list_terms(
    shards: tl.tensor,
    shard_count: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    positions: tl.tensor,
    bag_count: tl.tensor,
    ids: tl.tensor,
    id_count: tl.tensor,
    base: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    first: tl.tensor,
    no_key: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Fill `keys` and `sources` from `first` on, for the ids of one `Bags`.

    `shards` [shard_count, 2] has each shard's first key, and its padding row. The terms of that
    row, and of a shard whose first key is -1, get `no_key`.
    """
    terms = lanes_of_program(LANES)
    exists = terms < id_count
    bags = last_at_most(offsets, 1, bag_count, terms)
    shard = shards + 2 * last_at_most(starts, 1, shard_count, bags)
    first_key = tl.load(shard)
    row = tl.load(ids + terms, exists, other=0)
    key = tl.where((first_key < 0) | (row == tl.load(shard + 1)), no_key, first_key + row)
    tl.store(keys + first + terms, key.to(keys.dtype.element_ty), exists)
    tl.store(sources + first + terms, base + tl.load(positions + bags), exists)


@triton.jit
def find_shard(
    shards: tl.tensor, FIELDS: tl.constexpr, shard_count: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """The number of each key's shard, its row there, and whether it is in a shard at all."""
    number = last_at_most(shards + FIRST_KEY, FIELDS, shard_count, key)
    row = key - tl.load(shards + number * FIELDS + FIRST_KEY)
    return number, row, (row >= 0) & (row < tl.load(shards + number * FIELDS + HEIGHT))


@triton.jit(do_not_specialize=["shard_count", "base", "first_sum", "stride"])
def sum_pieces(
    shards: tl.tensor,
    shard_count: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    base: tl.tensor,
    sums: tl.tensor,
    first_sum: tl.tensor,
    stride: tl.tensor,
    FIELDS: tl.constexpr,
    TERMS: tl.constexpr,
    VECTOR: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the sum of each piece of `TERMS` terms that has one key, from row `first_sum` on.

    The grid is (pieces, tiles of columns), and `sums` is [any, stride]. Without `sources`, it adds
    up the pieces of the next smaller size, which are the first rows of `sums`.
    """
    piece = tl.program_id(0).to(tl.int64)
    key = tl.load(keys + piece * TERMS)
    if key == tl.load(keys + piece * TERMS + TERMS - 1):
        number, _, in_shard = find_shard(shards, FIELDS, shard_count, key)
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        in_row = in_shard & (columns < width_of(shards + number * FIELDS, VECTOR))
        members = piece * PIECE + tl.arange(0, PIECE)
        if sources is None:
            cells = cells_at(sums, members * stride, columns, VECTOR)
        else:
            cells = cells_of(0, base + tl.load(sources + members), columns, tl.float32, VECTOR)
        values = tl.load(cells, in_row[None, :], other=0.0)
        if scales is not None:
            values *= tl.load(scales + members)[:, None]
        target = sums + (first_sum + piece) * (stride // VECTOR * VECTOR) + columns
        tl.store(target, tl.sum(values, 0), in_row)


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
    sources: tl.tensor,
    scales: tl.tensor,
    term_count: tl.tensor,
    base: tl.tensor,
    piece_sums: tl.tensor,
    stride: tl.tensor,
    term: tl.tensor,
    active: tl.tensor,
    first_column: tl.tensor,
    columns: tl.tensor,
    in_row: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """[rows, columns]: the sum of the run that starts at each `active` one of `term` [rows].

    Each row's `columns` count from its `first_column`. `piece_sums` [pieces, stride] has the sums
    of the small pieces, and then those of the large ones.
    """
    key = tl.load(keys + term, active, other=0)
    sums = tl.zeros(in_row.shape, tl.float32)
    while tl.max(active.to(tl.int32)) > 0:
        large = _run_covers(keys, term_count, key, term, active, PIECE * PIECE)
        in_piece = _run_covers(keys, term_count, key, term, active, PIECE)
        alone = active & ~in_piece

        starts = base + tl.load(sources + term, alone, other=0) + first_column
        cells = cells_of(0, starts, columns, tl.float32, VECTOR)
        values = tl.load(cells, alone[:, None] & in_row, other=0.0)
        if scales is not None:
            values *= tl.load(scales + term, alone, other=0.0)[:, None]
        piece = tl.where(large, term_count // PIECE + term // (PIECE * PIECE), term // PIECE)
        cells = cells_at(piece_sums, piece * stride + first_column, columns, VECTOR)
        sums += values + tl.load(cells, in_piece[:, None] & in_row, other=0.0)

        term += tl.where(large, PIECE * PIECE, tl.where(in_piece, PIECE, 1))
        active = tl.load(keys + term, active & (term < term_count), other=-1) == key
    return sums
