"""Criteo's click logs: raw text, and the NumPy files that TorchRec and MLPerf make of it."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.trainer.data.formats.columnar import numbered
from shardwright.trainer.data.formats.criteo_names import COUNTS, IDS, companions
from shardwright.trainer.data.formats.delimited import Delimited, Row
from shardwright.trainer.data.formats.names import plain
from shardwright.trainer.data.formats.source import Block, ColumnBatch

_ROWS_PER_BLOCK = 2**15


def raw_text(path: Path, rows: list[Row]) -> Delimited:
    """Columns go by position: perhaps a row id, perhaps the label, then the counts and the ids."""
    source = _match_layout(path, rows)
    if source is not None:
        return source
    width = max(len(row.fields) for row in rows if row.number == rows[0].number)
    raise ShardwrightError(
        f"{path}: a raw Criteo row has 40 fields (label, 13 numbers, 26 ids), but the first here "
        f"has {width}"
    )


def _match_layout(path: Path, rows: list[Row]) -> Delimited | None:
    """A reader for the first layout of columns that fits `rows`, or None if none does."""
    features = [*COUNTS, *IDS]
    wide_rows = [row for row in rows if len(row.fields) >= len(features)]
    if not wide_rows:
        return None
    shapes = Counter((row.separator, len(row.fields)) for row in wide_rows)
    separator, width = shapes.most_common(1)[0][0]
    wide_rows = [row for row in wide_rows if (row.separator, len(row.fields)) == (separator, width)]
    first = wide_rows[0]

    # Fields 2 to 12 are counts in every layout, so letters there are titles.
    if all(re.match("[A-Z_a-z]", field.strip()) for field in first.fields[2:13]):
        titles = first.fields
        data = [row.fields for row in wide_rows[1:]]
        skip = first.number + 1
    else:
        titles = []
        data = [row.fields for row in wide_rows]
        # A line above that starts with a label is no title, but a row that is cut short.
        cut_short = any(row.fields[0] in ("0", "1") for row in rows if row.number < first.number)
        skip = 0 if cut_short else first.number

    for labelled, row_id_columns in product((True, False), (0, 1)):
        header = [""] * row_id_columns
        if labelled:
            header.append("label")
        header += features
        if width < len(header) or any(any(fields[len(header) :]) for fields in data):
            continue
        if labelled:
            labels = [fields[row_id_columns] for fields in data]
            if not _are_labels(labels, titles[row_id_columns:]):
                continue
        header += [""] * (width - len(header))
        return Delimited(path, header, separator, skip)
    return None


def _are_labels(values: list[str], titles: list[str]) -> bool:
    """Whether a column holds labels. Its title, if it has one, is the first of `titles`."""
    if titles and re.fullmatch(r"|id|index|unnamed:.*", plain(titles[0])):
        return False
    labels = sum(bool(re.fullmatch(r"-?[01](\.0)?|true|false", plain(v))) for v in values)
    return labels >= 0.8 * len(values)


class Arrays:
    """Reads the NumPy files of one day, given its `_dense.npy`."""

    def __init__(self, path: Path) -> None:
        day = path.with_name(path.name.removesuffix("_dense.npy"))
        self._dense, ids, *labels = map(_Matrix, companions(day))
        self._ids = [ids]
        if ids.path.suffix == ".npz":
            self._ids = [_Matrix(ids.path, f"{number}.npy") for number in range(len(IDS))]
        widths = [(self._dense, len(COUNTS))]
        widths += [(matrix, 1) for matrix in labels]
        widths += [(matrix, matrix.width if matrix.member else len(IDS)) for matrix in self._ids]
        for matrix, width in widths:
            if (matrix.rows, matrix.width) != (self._dense.rows, width):
                raise ShardwrightError(
                    f"{matrix.path} has shape [{matrix.rows}, {matrix.width}], where "
                    f"[{self._dense.rows}, {width}] is expected"
                )
        # TorchRec gives the rows of Kaggle's test file a label of -1.
        self._labels = [
            matrix for matrix in labels if (matrix.read(0, _ROWS_PER_BLOCK) != -1).any()
        ]
        self.unusable: dict[str, str] = {}
        self.header = [*COUNTS, *IDS]
        if self._labels:
            self.header.append("label")
        self.multi_valued = [
            name for name, matrix in zip(IDS, self._ids, strict=False) if matrix.member
        ]

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        for start in range(0, self._dense.rows, _ROWS_PER_BLOCK):
            progress = min(1, (start + _ROWS_PER_BLOCK) / self._dense.rows)
            yield Block(progress, partial(self._parse, start, positions))

    def _parse(self, start: int, positions: list[int]) -> ColumnBatch:
        dense = self._dense.read(start, _ROWS_PER_BLOCK)
        if dense.dtype.kind == "f":  # stored as logarithms
            dense = np.exp(dense, dtype=np.float64)
        columns = [pa.array(column) for column in dense.T]
        for matrix in (*self._ids, *self._labels):
            values = matrix.read(start, _ROWS_PER_BLOCK)
            if matrix.member:
                columns.append(pa.FixedSizeListArray.from_arrays(values.ravel(), matrix.width))
            else:
                columns += map(pa.array, values.T)
        return numbered([columns[position] for position in positions], start)


class _Matrix:
    """An .npy file, or one inside an .npz, read in parts. A map of it would fill our memory."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path = path
        self.member = member
        if path.suffix == ".npz" and member is None:
            return
        with path.open("rb") as file:
            if member:
                _seek_member(file, path, member)
            shape, self._by_column, self._dtype = _read_npy_header(file, path)
            self._start = file.tell()
        if self._dtype.kind not in "iufb" or not shape:
            raise ShardwrightError(f"{path} holds {self._dtype}, not an array of numbers")
        self.rows = shape[0]
        self.width = prod(shape[1:])

    def read(self, start: int, count: int) -> NDArray[Any]:
        """[count, width] from row `start` on, or fewer rows at the end of the file."""
        count = min(count, self.rows - start)
        if self._by_column:
            columns = [
                self._values(column * self.rows + start, count) for column in range(self.width)
            ]
            return np.stack(columns, 1)
        return self._values(start * self.width, count * self.width).reshape(count, self.width)

    def _values(self, start: int, count: int) -> NDArray[Any]:
        offset = self._start + start * self._dtype.itemsize
        values: NDArray[Any] = np.fromfile(self.path, self._dtype, count, offset=offset)
        if len(values) < count:
            raise ShardwrightError(f"{self.path} is cut short")
        return values


def _read_npy_header(file: IO[bytes], path: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The array's shape, whether it is stored by column, and its dtype."""
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            return np.lib.format.read_array_header_1_0(file)
        return np.lib.format.read_array_header_2_0(file)
    except (SyntaxError, TokenError, TypeError):  # NumPy reads the header as a Python literal
        raise ShardwrightError(f"{path} has a damaged header") from None


def _seek_member(file: IO[bytes], path: Path, member: str) -> None:
    """Move `file` to the first byte of an uncompressed member of the zip archive."""
    with zipfile.ZipFile(path) as archive:
        entry = archive.NameToInfo.get(member)
    if entry is None or entry.compress_type != zipfile.ZIP_STORED:
        raise ShardwrightError(f"{path} must hold the arrays 0 to 25, as numpy.savez writes them")
    file.seek(entry.header_offset + 26)  # the lengths of the two fields that end the entry's header
    file.seek(int(np.frombuffer(file.read(4), "<u2").sum()), 1)
