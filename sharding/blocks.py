"""Bounds the memory of work on a whole table."""

from collections.abc import Iterator


def row_blocks(rows: int, width: int, values: int = 2**21) -> Iterator[slice]:
    """Slices of about `values` values."""
    height = max(1, values // width)
    return (slice(top, min(top + height, rows)) for top in range(0, rows, height))
