"""CSV and its kin: fields between separators, perhaps quoted."""

import csv
import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.text_encoding import as_text
from shardwright.trainer.data.formats.lines import Lines, blocks_of, newlines
from shardwright.trainer.data.formats.names import plain
from shardwright.trainer.data.formats.source import MAX_COLUMNS, Block, ColumnBatch

SEPARATORS = (",", "\t", ";", "::", "|", " ")

_LINES_SEEN = 40
_STAND_IN = "\x1f"  # for a separator of several bytes, which Arrow cannot take


class Row(NamedTuple):
    """A line at the start of a file, split in one of the possible ways."""

    number: int  # from 0
    separator: str
    fields: list[str]


def first_rows(path: Path, head: str, separator: str | None) -> list[Row]:
    """The first lines of `head`, split by `separator` or, without one, by each usual one."""
    rows: list[Row] = []
    for number, line in enumerate(head.split("\n", _LINES_SEEN)[:_LINES_SEEN]):
        for candidate in [separator] if separator else SEPARATORS:
            if candidate != " " and line.count(candidate) >= 2 * MAX_COLUMNS and not rows:
                raise too_wide(path)
            text = line.replace(candidate, _STAND_IN).replace("\r", " ")
            try:
                fields = next(csv.reader([text], delimiter=_STAND_IN))
            except csv.Error:  # a field of more than 128 KiB
                fields = text.split(_STAND_IN)
            if any(map(str.strip, fields)):
                fields = [field.replace(_STAND_IN, candidate) for field in fields]
                rows.append(Row(number, candidate, fields))
    return rows


def _chunk_bytes(text: bytes) -> int:
    """Arrow is quicker on chunks that stay in the CPU's cache, but each must hold a row's end."""
    step = 2**19
    lines_are_short = all(
        text.find(b"\n", start, start + step) >= 0 for start in range(0, len(text), step)
    )
    return 2 * step if lines_are_short and b'"' not in text else len(text) + 1


def too_wide(path: Path) -> ShardwrightError:
    return ShardwrightError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns")


@dataclasses.dataclass
class Delimited:
    """A `Source` for a text file with separators. Every column is read as text."""

    path: Path
    header: list[str]
    separator: str = ","
    skip: int = 0  # lines above the first row
    unusable: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def with_header(cls, path: Path, rows: list[Row], expected_names: Sequence[str]) -> "Delimited":
        """The header is the line with most of the `expected_names`, as wide as the other lines."""
        names = set(map(plain, expected_names))
        widths = Counter((row.separator, len(row.fields)) for row in rows)

        def likeness(row: Row) -> tuple[int, bool, int]:
            matching_names = len(names.intersection(map(plain, row.fields)))
            is_split = len(row.fields) > 1 and row.separator != " "
            return matching_names, is_split, widths[row.separator, len(row.fields)]

        number, separator, fields = max(rows, key=likeness)
        return cls(path, fields, separator, number + 1)

    @classmethod
    def with_names(cls, path: Path, rows: list[Row], names: Sequence[str]) -> "Delimited":
        """For a file without a header. A first row that repeats the names is skipped."""
        fitting = [
            row
            for row in rows
            if len(row.fields) >= len(names) and not any(row.fields[len(names) :])
        ]
        if not fitting:
            width = max(len(row.fields) for row in rows if row.number == rows[0].number)
            raise ShardwrightError(
                f"data.columns has {len(names)} names, but the first row of {path} has {width}"
            )
        separator = Counter(row.separator for row in fitting).most_common(1)[0][0]
        number, _, fields = next(row for row in fitting if row.separator == separator)
        titled = [plain(field) for field in fields[: len(names)]] == list(map(plain, names))
        header = [*names, *[""] * (len(fields) - len(names))]
        return cls(path, header, separator, number + 1 if titled else 0)

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        for lines in blocks_of(self.path, self._end_of_rows, self.skip):
            yield Block(lines.progress, partial(self._parse, lines, positions))

    def _row_pattern(self) -> bytes:
        """A regex for one row. A quote counts only at the start of a field, as in Arrow."""
        separator = re.escape(self.separator.encode())
        if len(self.separator.encode()) == 1:
            unquoted = b"[^%s\n]*+" % separator
        else:
            unquoted = b"(?:(?!%s)[^\n])*+" % separator
        field = b'(?:"(?:[^"]++|"")*+"|(?!"))' + unquoted
        return b"%s(?:%s%s)*+\n" % (field, separator, field)

    def _end_of_rows(self, text: bytes) -> int:
        """Where the last whole row ends. `text` is whole lines, but a quoted field may go on."""
        if b'"' not in text:
            return len(text)
        rows = re.match(b"(?:%s)*+" % self._row_pattern(), text)
        assert rows is not None
        return rows.end()

    def _line_of(self, lines: Lines, record: int) -> str:
        """The line on which a block's row number `record` starts, as "line 12"."""
        rows = re.finditer(self._row_pattern(), lines.text)
        start = next((row.start() for row in islice(rows, record, None)), len(lines.text))
        number = lines.first + lines.text.count(b"\n", 0, start)
        return f"line {number}"

    def _parse(self, lines: Lines, positions: list[int]) -> ColumnBatch:
        text = as_text(lines.text).encode()
        separator = self.separator
        if len(separator.encode()) > 1:
            text = text.replace(separator.encode(), _STAND_IN.encode())
            separator = _STAND_IN
        dropped: list[int] = []  # the records that Arrow left out, blank ones included
        malformed_count = 0
        first_malformed: Any = None

        def on_malformed(row: Any) -> str:
            nonlocal malformed_count, first_malformed
            dropped.append(row.number - 1)
            if row.text.strip(separator + ' \t"'):
                malformed_count += 1
                if first_malformed is None:
                    first_malformed = row
            return "skip"

        table = self._read(text, separator, positions, on_malformed)
        if len(table) + len(dropped) != newlines(text):
            self._check_line_breaks(lines)
        blank = _blank_rows(table)
        if len(blank) and len(positions) < len(self.header):
            # A row is not blank if a column that was not asked for has a value.
            all_columns = self._read(text, separator, range(len(self.header)), lambda _: "skip")
            blank = _blank_rows(all_columns)
        kept = np.delete(np.arange(len(table)), blank)
        if len(blank):
            table = table.take(kept)

        def locate(row: int) -> str:
            record = int(kept[row])
            for dropped_record in dropped:
                if dropped_record <= record:
                    record += 1
            return self._line_of(lines, record)

        fault = ""
        if first_malformed is not None:
            row = first_malformed
            fault = (
                f"{self._line_of(lines, row.number - 1)}: {row.actual_columns} fields where "
                f"{len(self.header)} are expected, in "
                f"{row.text[:80].replace(separator, self.separator)!r}"
            )
        columns = [column.combine_chunks() for column in table.columns]
        return ColumnBatch(
            columns,
            locate,
            malformed=malformed_count,
            first_malformed=fault,
            decimal_comma=self.separator == ";",
        )

    def _read(
        self,
        text: bytes,
        separator: str,
        positions: Iterable[int],
        on_malformed: Callable[[Any], str],
    ) -> pa.Table:
        names = list(map(str, positions))
        return pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=_chunk_bytes(text),
                column_names=list(map(str, range(len(self.header)))),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=b'"' in text,
                ignore_empty_lines=False,  # so that rows can be traced to lines
                invalid_row_handler=on_malformed,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),  # ids keep their leading zeros
                include_columns=names,
            ),
        )

    def _check_line_breaks(self, lines: Lines) -> None:
        """Two stray quotes make one field of all rows between them, each of which looks whole."""
        separator = self.separator.encode()
        separators_per_row = len(self.header) - 1
        for row in re.finditer(self._row_pattern(), lines.text):
            row_lines = row[0].split(b"\n")[:-1]
            if (
                len(row_lines) > 1
                and separators_per_row
                and all(line.count(separator) == separators_per_row for line in row_lines)
            ):
                first = lines.first + lines.text.count(b"\n", 0, row.start())
                raise ShardwrightError(
                    f"{self.path}, line {first}: a field opens with a quote that only line "
                    f"{first + len(row_lines) - 1} closes. Remove it, or quote the field properly."
                )


def _blank_rows(table: pa.Table) -> NDArray[np.int64]:
    """The numbers of the rows that are nothing but separators, as spreadsheets save them."""
    blank = np.arange(len(table))
    for column in table.columns:
        if not len(blank):
            break
        candidates = column if len(blank) == len(table) else column.take(blank)
        blank = blank[pc.binary_length(pc.utf8_trim_whitespace(candidates)).to_numpy() == 0]
    return blank
