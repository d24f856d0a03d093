"""A file in Hive partition folders, whose names give it further columns."""

from collections.abc import Iterator, Mapping
from functools import partial

import pyarrow as pa

from shardwright.trainer.data.formats.names import plain
from shardwright.trainer.data.formats.source import Block, ColumnBatch, Source


class Partitioned:
    """A `Source` with the file's columns, and then those of `partition` that the file lacks."""

    def __init__(self, file: Source, partition: Mapping[str, str]) -> None:
        self._file = file
        titles = set(map(plain, file.header))
        self.constants = {
            name: value for name, value in partition.items() if plain(name) not in titles
        }
        self.header = [*file.header, *self.constants]
        self.unusable = file.unusable

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        width = len(self._file.header)
        in_file = [position for position in positions if position < width]
        if not in_file:  # some column has to tell the number of rows
            in_file = [next(n for n, title in enumerate(self.header) if title not in self.unusable)]
        for block in self._file.blocks(in_file):
            yield Block(block.progress, partial(self._parse, block, in_file, positions))

    def _parse(self, block: Block, in_file: list[int], positions: list[int]) -> ColumnBatch:
        batch = block.parse()
        columns = dict(zip(in_file, batch.columns, strict=True))
        for position in set(positions) - set(in_file):
            value = pa.scalar(self.constants[self.header[position]], pa.string())
            columns[position] = pa.repeat(value, len(batch.columns[0]))
        return batch._replace(columns=[columns[position] for position in positions])
