"""JSON Lines: an object on each line, whose keys are the columns."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from shardwright.errors import ShardwrightError
from shardwright.trainer.data.formats.lines import Lines, as_utf8, blocks_of
from shardwright.trainer.data.formats.source import Block, ColumnBatch, plain

_LINES_SEEN = 5000

# Every value is put in quotes first. Arrow would else round 64-bit ids, and refuse a key that
# holds a number on one line and text on the next.
_TEXT_OR_BARE = r'"((?:[^"\\]|\\.)*)"|(-?\d[\d.eE+-]*|true|false|NaN|-?Infinity)'


class JsonLines:
    """A `Source` whose columns are the keys of the first lines, except those of nested values."""

    def __init__(self, path: Path, head: str) -> None:
        self._path = path
        kinds: dict[str, type] = {}
        for line in head.split("\n", _LINES_SEEN)[:_LINES_SEEN]:
            for key, value in _fields(line).items():
                if kinds.get(key) in (None, type(None)):
                    kinds[key] = dict if _is_nested_list(value) else type(value)
        self.header = [key for key, kind in kinds.items() if kind is not dict]
        self._types = [
            pa.list_(pa.string()) if kinds[key] is list else pa.string() for key in self.header
        ]

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        spellings = Counter(map(plain, self.header))
        for position in positions:
            key = self.header[position]
            if spellings[plain(key)] > 1:
                raise ShardwrightError(f"{self._path} spells the key '{key}' in several ways")
        schema = pa.schema(
            [(self.header[position], self._types[position]) for position in positions]
        )
        for lines in blocks_of(self._path):
            yield Block(lines.progress, partial(_parse, lines, schema))


def _is_nested_list(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict | list) for item in value)


def _fields(line: str) -> dict[str, object]:
    """The object on a line, or an empty one if the line holds anything else."""
    try:
        value = json.loads(line, parse_int=str)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _parse(lines: Lines, schema: pa.Schema) -> ColumnBatch:
    texts = pc.split_pattern(pa.array([as_utf8(lines.text)]).view(pa.string()), "\n").flatten()
    non_blank = np.flatnonzero(pc.not_equal(pc.utf8_trim_whitespace(texts), ""))
    quoted = pc.replace_substring_regex(texts.take(non_blank), _TEXT_OR_BARE, r'"\1\2"')
    faults: dict[int, str] = {}
    table = pa.concat_tables([schema.empty_table(), *_tables(quoted, 0, schema, faults)])
    line_numbers = np.delete(non_blank, list(faults)) + lines.first
    fault = ""
    if faults:
        index, reason = next(iter(faults.items()))
        shown = texts[non_blank[index]].as_py()[:80]
        fault = f"line {non_blank[index] + lines.first}: {reason}, in {shown!r}"
    columns = [column.combine_chunks() for column in table.columns]
    return ColumnBatch(
        columns,
        lambda row: f"line {line_numbers[row]}",
        malformed=len(faults),
        first_malformed=fault,
    )


def _tables(
    lines: pa.Array, start: int, schema: pa.Schema, faults: dict[int, str]
) -> Iterator[pa.Table]:
    """Tables of the rows of `lines`, which are a block's lines from index `start` on.

    Lines that fail are found by halving, and `faults` gets the reason under their index.
    """
    if not len(lines):
        return
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()
    reason = "it is not one JSON object"
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        if len(table) == len(lines):
            yield table
            return
    except pa.ArrowInvalid as error:
        reason = str(error).removesuffix(" in row 0").rstrip(".")[:120]
    if len(lines) == 1:
        faults[start] = reason
        return
    half = len(lines) // 2
    yield from _tables(lines[:half], start, schema, faults)
    yield from _tables(lines[half:], start + half, schema, faults)
