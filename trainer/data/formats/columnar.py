"""Files that hold typed columns: Parquet, Feather, and Delta tables."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from shardwright.errors import ShardwrightError, missing_extra
from shardwright.trainer.data.files import natural_sort_key
from shardwright.trainer.data.formats.names import plain
from shardwright.trainer.data.formats.source import Block, ColumnBatch, field_of, holds_objects

_VALUES_PER_BLOCK = 2**21
_VALUES_PER_LIST = 256  # as a guess, for a list of floats whose type has no length


class Columnar(ABC):
    """A `Source` with an Arrow schema.

    A struct's field is a column if it is named, as `a.b`. So is a map to numbers.
    """

    def __init__(self, path: Path, schema: pa.Schema, expected_names: Sequence[str]) -> None:
        self._path = path
        self._schema = schema
        self.header: list[str] = []
        self.unusable: dict[str, str] = {}
        self._steps: list[tuple[str, ...]] = []  # to each column, from the top of the schema
        self._types: list[pa.DataType] = []
        self._widths: dict[int, int] = {}  # values a row by position, where those are several
        expected = set(map(plain, expected_names))
        named = expected - set(map(plain, schema.names))
        for steps, kind in _fields(schema):
            title = ".".join(steps)
            if len(steps) > 1 and plain(title) not in named:
                continue
            self.header.append(title)
            self._steps.append(steps)
            self._types.append(kind)
            if pa.types.is_struct(kind):
                self.unusable[title] = holds_objects(title, [field.name for field in kind])
            elif pa.types.is_map(kind) and _is_number(kind.item_type):
                if plain(title) not in expected:
                    advice = f"for weighted ids, +data.per_column.{title}={{weighted:true}}"
                    self.unusable[title] = f"of type {kind}: {advice}"
            elif pa.types.is_map(kind) or pa.types.is_union(kind):
                self.unusable[title] = f"of type {kind}"

    def expect_vectors(self) -> None:
        """Count a list of floats as many values, when the rows of a block are chosen."""
        for position, kind in enumerate(self._types):
            item_type = getattr(kind, "value_type", kind)
            if pa.types.is_fixed_size_list(kind):
                self._widths[position] = max(1, kind.list_size)
            elif pa.types.is_nested(kind) and pa.types.is_floating(item_type):
                self._widths[position] = _VALUES_PER_LIST

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        wanted = [self._steps[position] for position in positions]
        names = list(dict.fromkeys(steps[0] for steps in wanted))
        width = sum(self._widths.get(position, 1) for position in positions)
        rows_read = 0
        for progress, batch in self._batches(names, min(2**16, _VALUES_PER_BLOCK // width or 1)):
            columns = [field_of(batch.column(top), inner) for top, *inner in wanted]
            yield Block(progress, partial(numbered, columns, rows_read))
            rows_read += len(batch)

    @abstractmethod
    def _batches(self, names: list[str], rows: int) -> Iterator[tuple[float, pa.RecordBatch]]:
        """Batches of up to `rows` rows, each with the fraction of the file that is then read."""


class Parquet(Columnar):
    def __init__(self, path: Path, expected_names: Sequence[str]) -> None:
        super().__init__(path, pyarrow.parquet.read_schema(path), expected_names)

    def _batches(self, names: list[str], rows: int) -> Iterator[tuple[float, pa.RecordBatch]]:
        rows_read = 0
        with pyarrow.parquet.ParquetFile(self._path, buffer_size=2**16, pre_buffer=False) as file:
            for batch in file.iter_batches(rows, columns=names, use_threads=False):
                rows_read += len(batch)
                yield rows_read / file.metadata.num_rows, batch


class Feather(Columnar):
    """Arrow's IPC file, which is Feather 2, or its IPC stream, as Hugging Face saves data sets."""

    def __init__(self, path: Path, expected_names: Sequence[str], *, stream: bool) -> None:
        self._stream = stream
        with pa.OSFile(str(path)) as file:
            reader = pa.ipc.open_stream(file) if stream else pa.ipc.open_file(file)
        super().__init__(path, reader.schema, expected_names)

    def _batches(self, names: list[str], rows: int) -> Iterator[tuple[float, pa.RecordBatch]]:
        options = pa.ipc.IpcReadOptions(
            use_threads=False, included_fields=list(map(self._schema.names.index, names))
        )
        with pa.OSFile(str(self._path)) as file:
            if self._stream:
                reader = pa.ipc.open_stream(file, options=options)
                batches = ((file.tell() / file.size(), batch) for batch in reader)
            else:
                reader = pa.ipc.open_file(file, options=options)
                count = reader.num_record_batches
                batches = (((n + 1) / count, reader.get_batch(n)) for n in range(count))
            yield from _resized(batches, rows)


class Delta(Columnar):
    """A Delta table, as of the commit whose file in `_delta_log` is `path`."""

    def __init__(self, path: Path, expected_names: Sequence[str]) -> None:
        root = path.absolute().parent.parent
        try:
            import deltalake
        except ImportError:
            raise ShardwrightError(
                missing_extra(f"{root} is a Delta table, which", "deltalake", "delta")
            ) from None
        from pyarrow import fs

        local_files = fs.SubTreeFileSystem(str(root), fs.LocalFileSystem())
        try:
            table = deltalake.DeltaTable(root, version=int(path.stem))
            self._dataset = table.to_pyarrow_dataset(filesystem=local_files)
        except deltalake.exceptions.DeltaError as error:
            raise ShardwrightError(
                f"cannot read the Delta table {root}: {str(error).splitlines()[0][:200]}"
            ) from None
        super().__init__(path, self._dataset.schema, expected_names)

    def _batches(self, names: list[str], rows: int) -> Iterator[tuple[float, pa.RecordBatch]]:
        files = sorted(self._dataset.get_fragments(), key=lambda file: natural_sort_key(file.path))
        batches = (
            (number / len(files), batch)
            for number, file in enumerate(files, 1)
            for batch in file.to_batches(self._schema, names, batch_size=rows, use_threads=False)
        )
        return _resized(batches, rows)


def _is_number(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def _fields(
    fields: Iterable[pa.Field], above: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    """The names that lead to each field, also inside structs, and the field's type."""
    for field in fields:
        yield (*above, field.name), field.type
        if pa.types.is_struct(field.type):
            yield from _fields(field.type, (*above, field.name))


def _resized(
    batches: Iterable[tuple[float, pa.RecordBatch]], rows: int
) -> Iterator[tuple[float, pa.RecordBatch]]:
    """Batches of up to `rows` rows: small ones are joined, and large ones are cut."""
    held: list[pa.RecordBatch] = []
    held_rows = 0
    for progress, batch in batches:
        for start in range(0, len(batch), rows):
            part = batch.slice(start, rows)
            if held_rows + len(part) > rows:
                yield progress, pa.concat_batches(held)
                held = []
                held_rows = 0
            held.append(part)
            held_rows += len(part)
    if held:
        yield 1, pa.concat_batches(held)


def numbered(columns: list[pa.Array], rows_before: int) -> ColumnBatch:
    """A batch whose rows are located by number, for files that have no lines."""
    return ColumnBatch(columns, lambda row: f"row {rows_before + row + 1}")
