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
    def __init__(self, path: Path, head: str) -> None:
        self._path = path
        kinds: dict[str, type] = {}
        for line in head.split("\n", _LINES_SEEN)[:_LINES_SEEN]:
            for key, value in _fields(line).items():
                if kinds.get(key) in (None, type(None)):
                    nested = isinstance(value, list) and any(
                        isinstance(v, dict | list) for v in value
                    )
                    kinds[key] = dict if nested else type(value)
        self.header = [key for key, kind in kinds.items() if kind is not dict]
        self._types = [
            pa.list_(pa.string()) if kinds[key] is list else pa.string() for key in self.header
        ]

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        spellings = Counter(map(plain, self.header))
        for key in (self.header[at] for at in positions if spellings[plain(self.header[at])] > 1):
            raise ShardwrightError(f"{self._path} spells the key '{key}' in several ways")
        schema = pa.schema([(self.header[at], self._types[at]) for at in positions])
        for lines in blocks_of(self._path):
            yield Block(lines.share, partial(_parse, lines, schema))


def _fields(line: str) -> dict[str, object]:
    try:
        value = json.loads(line, parse_int=str)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _parse(lines: Lines, schema: pa.Schema) -> ColumnBatch:
    texts = pc.split_pattern(pa.array([as_utf8(lines.text)]).view(pa.string()), "\n").flatten()
    numbers = np.flatnonzero(pc.not_equal(pc.utf8_trim_whitespace(texts), ""))
    quoted = pc.replace_substring_regex(texts.take(numbers), _TEXT_OR_BARE, r'"\1\2"')
    faults: dict[int, str] = {}
    table = pa.concat_tables([schema.empty_table(), *_tables(quoted, 0, schema, faults)])
    kept, fault = np.delete(numbers, list(faults)) + lines.first, ""
    for index, reason in list(faults.items())[:1]:
        shown = texts[numbers[index]].as_py()[:80]
        fault = f"line {numbers[index] + lines.first}: {reason}, in {shown!r}"
    columns = [column.combine_chunks() for column in table.columns]
    return ColumnBatch(columns, lambda row: f"line {kept[row]}", len(faults), fault)


def _tables(
    lines: pa.Array, start: int, schema: pa.Schema, faults: dict[int, str]
) -> Iterator[pa.Table]:
    """The rows of `lines`. Those that fail are found by halving, and noted in `faults`."""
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
