"""The program that sums each bag's rows. A sequence is bags of one id."""

import triton
import triton.language as tl

from shardwright.sharding.kernels.triton.common import (
    SHARD_FIELDS,
    WEIGHTS,
    cells_at,
    cells_of,
    lanes_of_program,
    last_at_most,
    load_bf16_bits,
    width_of,
)

_IDS_AT_ONCE = tl.constexpr(4)  # of a bag, so that their rows are read from memory together


@triton.jit(do_not_specialize=["shard_count", "bag_count"])
def pool(
    shards: tl.tensor,
    shard_count: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    positions: tl.tensor,
    bag_count: tl.tensor,
    ids: tl.tensor,
    scales: tl.tensor,
    message: tl.tensor,
    BF16: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (tiles of bags, tiles of columns). See `Bags`; `scales` is its `weights`."""
    bags = lanes_of_program(ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    shard = shards + last_at_most(starts, 1, shard_count, bags) * SHARD_FIELDS
    width = width_of(shard, VECTOR)
    address = tl.load(shard + WEIGHTS)
    exists = (bags < bag_count) & (tl.program_id(1) * COLUMNS < width)
    in_row = columns[None, :] < width[:, None]
    first = tl.load(offsets + bags, exists, other=0)
    lengths = tl.load(offsets + bags + 1, exists, other=0) - first

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    longest = tl.max(lengths)
    done = tl.zeros([], tl.int64)
    while done < longest:
        for ahead in tl.static_range(_IDS_AT_ONCE):
            present = done + ahead < lengths
            row_offsets = tl.load(ids + first + done + ahead, present, other=0) * width
            mask = present[:, None] & in_row
            if BF16:
                cells = cells_of(address, row_offsets, columns, tl.int16, VECTOR)
                rows = load_bf16_bits(cells, mask).to(tl.float32, bitcast=True)
            else:
                cells = cells_of(address, row_offsets, columns, tl.float32, VECTOR)
                rows = tl.load(cells, mask, other=0.0)
            if scales is not None:
                rows *= tl.load(scales + first + done + ahead, present, other=0.0)[:, None]
            sums += rows
        done += _IDS_AT_ONCE

    targets = cells_at(message, tl.load(positions + bags, exists, other=0), columns, VECTOR)
    tl.store(targets, sums, exists[:, None] & in_row)
