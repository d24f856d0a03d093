"""Reads Parquet files, a block of rows at a time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from shardwright.trainer.data.formats.source import Block, ColumnBatch

_VALUES_PER_BLOCK = 2**21


class Parquet:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.header: list[str] = pyarrow.parquet.read_schema(path).names

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        names = [self.header[position] for position in positions]
        rows_read = 0
        with pyarrow.parquet.ParquetFile(self._path, buffer_size=2**16, pre_buffer=False) as file:
            rows = min(2**16, _VALUES_PER_BLOCK // len(names))
            for batch in file.iter_batches(rows, columns=names, use_threads=False):
                columns = [_computable(batch.column(name)) for name in names]
                parse = partial(numbered, columns, rows_read)
                rows_read += len(batch)
                yield Block(rows_read / file.metadata.num_rows, parse)


def _computable(column: pa.Array) -> pa.Array:
    """The column in a type that Arrow's functions take. Raw ids, such as UUIDs, become hex text."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_fixed_size_binary(column.type):
        width = column.type.byte_width
        start = column.offset * width
        raw = column.buffers()[1].to_pybytes()[start : start + len(column) * width]
        digits = np.frombuffer(raw.hex().encode(), f"S{2 * width}")
        return pa.array(digits, mask=np.asarray(column.is_null())).cast(pa.string())
    wider = {pa.string_view(): pa.string(), pa.float16(): pa.float32()}
    return column.cast(wider.get(column.type, column.type))


def numbered(columns: list[pa.Array], rows_before: int) -> ColumnBatch:
    """A batch whose rows are located by number, for files that have no lines."""
    return ColumnBatch(columns, lambda row: f"row {rows_before + row + 1}")
