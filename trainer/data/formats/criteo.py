"""Criteo's click logs: raw text, and the NumPy files that TorchRec and MLPerf make of it."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.trainer.data.formats.criteo_names import COUNTS, IDS, companions
from shardwright.trainer.data.formats.delimited import Delimited, Row
from shardwright.trainer.data.formats.parquet import numbered
from shardwright.trainer.data.formats.source import Block, ColumnBatch, plain

_ROWS_A_BLOCK = 2**15


def raw_text(path: Path, rows: list[Row]) -> Delimited:
    """Columns go by position: perhaps a row id, perhaps the label, then the counts and the ids."""
    features = [*COUNTS, *IDS]
    wide = [row for row in rows if len(row.fields) >= len(features)]
    if wide:
        shape = Counter((row.separator, len(row.fields)) for row in wide).most_common(1)[0][0]
        wide = [row for row in wide if (row.separator, len(row.fields)) == shape]
        titles = []
        if all(re.match("[A-Z_a-z]", field.strip()) for field in wide[0].fields[2:13]):
            titles = wide[0].fields
        data = [row.fields for row in wide[bool(titles) :]]
        for labelled, lead in product((True, False), (0, 1)):
            header = [""] * lead + ["label"] * labelled + features
            fits = shape[1] >= len(header) and not any(any(f[len(header) :]) for f in data)
            if fits and (not labelled or _are_labels([f[lead] for f in data], titles[lead:])):
                header += [""] * (shape[1] - len(header))
                above = [row for row in rows if row.number < wide[0].number]
                cut_short = any(row.fields[0] in ("0", "1") for row in above)  # no title, then
                skip = wide[0].number + 1 if titles else 0 if cut_short else wide[0].number
                return Delimited(path, header, shape[0], skip)
    width = max(len(row.fields) for row in rows if row.number == rows[0].number)
    raise ShardwrightError(
        f"{path}: a raw Criteo row has 40 fields (label, 13 numbers, 26 ids), but the first here "
        f"has {width}"
    )


def _are_labels(values: list[str], titles: list[str]) -> bool:
    if titles and re.fullmatch(r"|id|index|unnamed:.*", plain(titles[0])):
        return False
    labels = sum(bool(re.fullmatch(r"-?[01](\.0)?|true|false", plain(v))) for v in values)
    return labels >= 0.8 * len(values)


class Arrays:
    """One day, given its `_dense.npy`."""

    def __init__(self, path: Path) -> None:
        day = path.with_name(path.name.removesuffix("_dense.npy"))
        self._dense, ids, *labels = map(_Matrix, companions(day))
        self._ids = [ids]
        if ids.path.suffix == ".npz":
            self._ids = [_Matrix(ids.path, f"{number}.npy") for number in range(len(IDS))]
        widths = [(self._dense, len(COUNTS)), *((each, 1) for each in labels)]
        widths += [(each, each.width if each.member else len(IDS)) for each in self._ids]
        for matrix, width in widths:
            if (matrix.rows, matrix.width) != (self._dense.rows, width):
                raise ShardwrightError(
                    f"{matrix.path} has shape [{matrix.rows}, {matrix.width}], where "
                    f"[{self._dense.rows}, {width}] is expected"
                )
        # TorchRec gives the rows of Kaggle's test file a label of -1.
        self._labels = [each for each in labels if (each.read(0, _ROWS_A_BLOCK) != -1).any()]
        self.header = [*COUNTS, *IDS, *["label"] * len(self._labels)]
        self.multi_valued = [n for n, m in zip(IDS, self._ids, strict=False) if m.member]

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        for start in range(0, self._dense.rows, _ROWS_A_BLOCK):
            share = min(1, (start + _ROWS_A_BLOCK) / self._dense.rows)
            yield Block(share, partial(self._parse, start, positions))

    def _parse(self, start: int, positions: list[int]) -> ColumnBatch:
        dense, *rest = (
            m.read(start, _ROWS_A_BLOCK) for m in (self._dense, *self._ids, *self._labels)
        )
        if dense.dtype.kind == "f":  # stored as logarithms
            dense = np.exp(dense, dtype=np.float64)
        columns = [pa.array(column) for column in dense.T]
        for matrix, values in zip((*self._ids, *self._labels), rest, strict=True):
            if matrix.member:
                columns.append(pa.FixedSizeListArray.from_arrays(values.ravel(), matrix.width))
            else:
                columns += map(pa.array, values.T)
        return numbered([columns[position] for position in positions], start)


class _Matrix:
    """An .npy file, or one inside an .npz, read in parts. A map of it would fill our memory."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path, self.member = path, member
        if path.suffix == ".npz" and member is None:
            return
        with path.open("rb") as file:
            if member:
                _seek_member(file, path, member)
            old = np.lib.format.read_magic(file) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            shape, self._by_column, self._dtype = read(file)
            self._start = file.tell()
        if self._dtype.kind not in "iufb" or not shape:
            raise ShardwrightError(f"{path} holds {self._dtype}, not an array of numbers")
        self.rows, self.width = shape[0], prod(shape[1:])

    def read(self, start: int, count: int) -> NDArray[Any]:
        count = min(count, self.rows - start)
        if self._by_column:
            columns = [self._values(at * self.rows + start, count) for at in range(self.width)]
            return np.stack(columns, 1)
        return self._values(start * self.width, count * self.width).reshape(count, self.width)

    def _values(self, start: int, count: int) -> NDArray[Any]:
        offset = self._start + start * self._dtype.itemsize
        values: NDArray[Any] = np.fromfile(self.path, self._dtype, count, offset=offset)
        if len(values) < count:
            raise ShardwrightError(f"{self.path} is cut short")
        return values


def _seek_member(file: IO[bytes], path: Path, member: str) -> None:
    with zipfile.ZipFile(path) as archive:
        entry = archive.NameToInfo.get(member)
    if entry is None or entry.compress_type != zipfile.ZIP_STORED:
        raise ShardwrightError(f"{path} must hold the arrays 0 to 25, as numpy.savez writes them")
    file.seek(entry.header_offset + 26)  # the lengths of the two fields that end the entry's header
    file.seek(int(np.frombuffer(file.read(4), "<u2").sum()), 1)
