"""What the Triton programs share: the table of shards, and the ways to read it.

A program works on a tile of some rows and `COLUMNS` columns. Each row of a tile may belong to
another shard, so one launch serves all widths, and columns past a row's width are masked.
`VECTOR` divides every width, position and address in values, which lets loads be that wide.
All offsets are 64-bit.
"""

import triton
import triton.language as tl

# The fields of a shard, each an int64. A row's *key* is its number among the rows of several
# shards, and its *lane* is its number among those that one launch visits.
FIRST_KEY = tl.constexpr(0)
HEIGHT = tl.constexpr(1)
WIDTH = tl.constexpr(2)
FIRST_LANE = tl.constexpr(3)
# The rest are addresses, or 0 for what the shard does not have. First, of its gradient:
DENSE_SUMS = tl.constexpr(4)
TOUCHED = tl.constexpr(5)
FACTOR = tl.constexpr(6)
# And of its matrices:
WEIGHTS = tl.constexpr(7)
LOWER_HALVES = tl.constexpr(8)  # of bf16 weights: see tables/split_bf16.py
MOMENTUM = tl.constexpr(9)  # SGD's buffer, or Adam's first moment
SQUARES = tl.constexpr(10)  # Adagrad's sums, or Adam's second moment
ROW_SQUARES = tl.constexpr(11)  # row-wise Adagrad's sums
SHARD_FIELDS = tl.constexpr(12)


@triton.jit
def lanes_of_program(LANES: tl.constexpr) -> tl.tensor:
    """[LANES]: this program's share of the numbers along the grid's first axis."""
    return tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)


@triton.jit
def last_at_most(
    edges: tl.tensor, step: tl.constexpr, count: tl.tensor, values: tl.tensor
) -> tl.tensor:
    """For each of `values`, the last index under `count` with `edges[index * step] <= value`."""
    index = tl.zeros(values.shape, tl.int64)
    span = count + tl.zeros([], tl.int64)
    while span > 1:
        half = span // 2
        index += tl.where(tl.load(edges + (index + half) * step) <= values, half, 0)
        span -= half
    return index


@triton.jit
def count_at_most(ascending: tl.tensor, count: tl.tensor, values: tl.tensor) -> tl.tensor:
    """For each of `values`, how many of `ascending` [count] are at most it. There must be some."""
    index = last_at_most(ascending, 1, count, values)
    return index + (tl.load(ascending + index) <= values).to(tl.int64)


@triton.jit
def width_of(shard: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`shard` points at the fields of each row's shard."""
    return tl.load(shard + WIDTH) // VECTOR * VECTOR


@triton.jit
def cells_at(
    base: tl.tensor, positions: tl.tensor, columns: tl.tensor, VECTOR: tl.constexpr
) -> tl.tensor:
    """Pointers [rows, columns] into a flat message, in which the rows start at `positions`."""
    return base + (positions // VECTOR * VECTOR)[:, None] + columns[None, :]


@triton.jit
def cells_of(
    address: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Pointers [rows, columns] to the rows that start `offsets` values after each `address`."""
    VALUE_BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    starts = (address + offsets * VALUE_BYTES).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(starts, VECTOR * VALUE_BYTES)[:, None] + columns[None, :]


@triton.jit
def floats_at(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.float32))


@triton.jit
def load_bf16_bits(cells: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The bits of bf16 numbers as those of fp32 ones, in int32."""
    return tl.load(cells, mask, other=0).to(tl.int32) << 16
