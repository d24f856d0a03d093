"""Reads named columns from delimited text or Parquet, a batch at a time."""

import codecs
import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from shardwright.planner.errors import ShardwrightError, suggest

MAX_LINE_BYTES = 2**22
_LINES_BEFORE_HEADER = 20
_DELIMITERS = ",\t;|"
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2"}

_Row = tuple[int, str, list[str]]  # a line's number, a delimiter, and the fields that it gives


@dataclass(frozen=True)
class _Layout:
    encoding: str
    delimiter: str
    skip_lines: int
    width: int
    positions: list[int]


def read_columns(
    path: Path, columns: dict[str, str], *, positional: bool
) -> Iterator[tuple[list[pa.Array], bool]]:
    """Batches of the columns, and whether their numbers may have decimal commas.

    `columns` maps each name to the config key that asked for it.
    """
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            yield from _parquet(path, columns)
            return
        if magic == b"PK\x03\x04":
            raise ShardwrightError(f"{path} is a zip or Excel file: unpack it, or save it as CSV")
        compression = next((c for m, c in _COMPRESSIONS.items() if magic.startswith(m)), None)
        yield from _delimited(path, compression, columns, positional)
    except (OSError, pa.ArrowException, UnicodeError, csv.Error) as error:
        reason = str(error).splitlines()[0][:200]
        if "straddl" in reason:
            reason = f"a line is longer than {MAX_LINE_BYTES:,} bytes, or a quote is never closed"
        raise ShardwrightError(f"cannot read {path}: {reason}") from None


def _parquet(path: Path, columns: dict[str, str]) -> Iterator[tuple[list[pa.Array], bool]]:
    with pyarrow.parquet.ParquetFile(path) as file:
        header = file.schema_arrow.names
        names = [header[position] for position in _positions(path, header, columns)]
        for batch in file.iter_batches(columns=names):
            yield [batch.column(name) for name in names], False


def _delimited(
    path: Path, compression: str | None, columns: dict[str, str], positional: bool
) -> Iterator[tuple[list[pa.Array], bool]]:
    with pa.input_stream(path, compression=compression) as stream:
        head = stream.read(MAX_LINE_BYTES)
    layout = _layout(path, head, columns, positional)
    if layout is None:
        return
    malformed: list[Any] = []

    def on_malformed(row: Any) -> str:
        if not row.text.strip(_DELIMITERS + " \x1a"):
            return "skip"
        malformed.append(row)
        return "error"

    names = [str(position) for position in layout.positions]
    # Read as bytes, so that ids keep their leading zeros and one odd byte fails nothing.
    options = (
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=MAX_LINE_BYTES,
            skip_rows=layout.skip_lines,
            column_names=[str(position) for position in range(layout.width)],
            encoding=layout.encoding if "16" in layout.encoding else "utf8",
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter, newlines_in_values=True, invalid_row_handler=on_malformed
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.binary()), include_columns=names
        ),
    )
    try:
        with pa.input_stream(path, compression=compression) as stream:
            for batch in pyarrow.csv.open_csv(stream, *options):
                yield batch.columns, layout.delimiter == ";"
    except pa.ArrowInvalid:
        if not malformed:
            raise
        row = malformed[0]
        raise ShardwrightError(
            f"{path}, line {row.number}: {row.actual_columns} fields where {layout.width} are "
            f"expected, in {row.text[:80]!r}"
        ) from None


def _layout(path: Path, head: bytes, columns: dict[str, str], positional: bool) -> _Layout | None:
    """How the file is written, judged from its start. None if it holds no rows."""
    encoding, text = _decode(head)
    lines = re.split(r"\r\n|\n|\r", text, maxsplit=_LINES_BEFORE_HEADER + 1)
    if len(lines) == 1 and len(head) == MAX_LINE_BYTES:
        raise ShardwrightError(f"{path}: the first line is longer than {MAX_LINE_BYTES:,} bytes")
    if not text.strip():
        return None
    if "\0" in lines[0]:
        raise ShardwrightError(f"{path} is neither text nor Parquet")
    rows = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter)))
        for number, line in enumerate(lines[:_LINES_BEFORE_HEADER])
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if positional:
        # Where no label is asked for, one may stand first all the same.
        extra = "data.label" not in columns.values() and any(
            len(r[2]) == len(columns) + 1 for r in rows
        )
        number, delimiter, fields = _first_data_row(path, rows, len(columns) + extra)
        positions = list(range(extra, len(columns) + extra))
    else:
        wanted = set(map(_plain, columns))
        number, delimiter, fields = max(
            rows, key=lambda row: (len(wanted.intersection(map(_plain, row[2]))), len(row[2]) > 1)
        )
        number, positions = number + 1, _positions(path, fields, columns)
    if not any(line.strip() for line in lines[number:]):
        return None
    return _Layout(encoding, delimiter, number, len(fields), positions)


def _first_data_row(path: Path, rows: list[_Row], width: int) -> _Row:
    """Of a file whose header is optional. A title or a header is all words, and data is not."""
    shaped = [row for row in rows if len(row[2]) >= width and not any(row[2][width:])]
    if not shaped:
        raise ShardwrightError(
            f"{path}: a raw Criteo row has {width} fields (label, 13 numbers, 26 ids), but the "
            f"first here has {max(len(row[2]) for row in rows[: len(_DELIMITERS)])}"
        )
    numeric = (row for row in shaped if any(re.fullmatch(r"[\d.]+", f.strip()) for f in row[2]))
    return next(numeric, shaped[0])


def _decode(head: bytes) -> tuple[str, str]:
    encoding = "utf-8-sig"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        return encoding, codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeDecodeError:
        return "cp1252", head.decode("cp1252", "replace")


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()


def _positions(path: Path, header: Sequence[str], columns: dict[str, str]) -> list[int]:
    """Where each column stands. Case and spaces count only between columns that they tell apart."""
    positions = []
    for name, key in columns.items():
        exact = [i for i, title in enumerate(header) if title == name]
        found = exact or [i for i, title in enumerate(header) if _plain(title) == _plain(name)]
        if not found:
            advice = suggest(name, (title[:60] for title in header))
            raise ShardwrightError(f"{key}: {path} has no column '{name}'. {advice}")
        if len(found) > 1:
            raise ShardwrightError(f"{key}: {path} has {len(found)} columns named '{name}'")
        if found[0] in positions:
            raise ShardwrightError(f"{key}: column '{name}' is named twice in the data keys")
        positions += found
    return positions
