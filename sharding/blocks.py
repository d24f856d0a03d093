"""Bounds the memory of work on a whole table."""

from collections.abc import Iterator


def row_blocks(rows: int, width: int, values: int = 2**21) -> Iterator[slice]:
    """Slices that cut the rows of a [rows, width] matrix into blocks of about `values` values."""
    block_rows = max(1, values // width)
    return (slice(start, min(start + block_rows, rows)) for start in range(0, rows, block_rows))
