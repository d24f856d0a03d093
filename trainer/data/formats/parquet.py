"""Parquet."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from shardwright.trainer.data.formats.source import Batch, Block

_VALUES_A_BLOCK = 2**21


class Parquet:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.header: list[str] = pyarrow.parquet.read_schema(path).names

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        names, done = [self.header[position] for position in positions], 0
        with pyarrow.parquet.ParquetFile(self._path, buffer_size=2**16, pre_buffer=False) as file:
            rows = min(2**16, _VALUES_A_BLOCK // len(names))
            for batch in file.iter_batches(rows, columns=names, use_threads=False):
                parse = partial(numbered, [batch.column(name) for name in names], done)
                done += len(batch)
                yield Block(done / file.metadata.num_rows, parse)


def numbered(columns: list[pa.Array], rows_before: int) -> Batch:
    return Batch(columns, lambda row: f"row {rows_before + row + 1}")
