"""JSON Lines: an object on each line, whose keys are the columns."""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from shardwright.errors import ShardwrightError
from shardwright.text_encoding import as_text
from shardwright.trainer.data.formats.lines import Lines, blocks_of
from shardwright.trainer.data.formats.names import plain
from shardwright.trainer.data.formats.source import (
    MAX_COLUMNS,
    Block,
    ColumnBatch,
    field_of,
    holds_objects,
)

_LINES_SEEN = 5000
_DECODER = json.JSONDecoder(parse_int=str)
_OTHER_KEYS_LISTED = 20  # in a block
_STRING = r'"(?:[^"\\]|\\.)*"'

# Every value is put in quotes first. Arrow would else round 64-bit ids, and refuse a key that
# holds a number on one line and text on the next.
_TEXT_OR_BARE = r'"((?:[^"\\]|\\.)*)"|(-?\d[\d.eE+-]*|true|false|NaN|-?Infinity)'


class JsonLines:
    """A `Source` whose columns are the keys of the first lines, and any others that are named.

    A key inside an object is named as `outer.inner`.
    """

    def __init__(self, path: Path, head: str, expected_names: Sequence[str]) -> None:
        self._path = path
        self._named = set(map(plain, expected_names))
        # Each key's first value that is not null, by the keys that lead to it.
        self._examples: dict[tuple[str, ...], object] = {}
        for line in head.split("\n", _LINES_SEEN)[:_LINES_SEEN]:
            self._note(_fields(line), all_keys=True)
        if self._examples:
            self._look_for_named_keys()
        top_keys = {steps[0] for steps in self._examples if len(steps) == 1}
        self._steps = [  # to each column. A key with a dot hides the field of that name.
            steps for steps in self._examples if len(steps) == 1 or ".".join(steps) not in top_keys
        ]
        self.header = [".".join(steps) for steps in self._steps]
        self.unusable = {}
        for title, steps in zip(self.header, self._steps, strict=True):
            example = self._examples[steps]
            if isinstance(example, dict):
                self.unusable[title] = holds_objects(title, list(example))
            elif isinstance(example, list) and any(isinstance(v, dict | list) for v in example):
                self.unusable[title] = "of lists of lists or objects"

    def _note(
        self, fields: dict[str, object], *, all_keys: bool, above: tuple[str, ...] = ()
    ) -> None:
        """Keep examples of an object's named keys, and with `all_keys` of the others too."""
        for key, value in fields.items():
            steps = (*above, key)
            if self._examples.get(steps) is None and (
                all_keys or _plain_title(steps) in self._named
            ):
                self._examples[steps] = value
            if isinstance(value, dict):
                prefix = f"{_plain_title(steps)}."
                if any(name.startswith(prefix) for name in self._named):
                    self._note(value, all_keys=False, above=steps)

    def _look_for_named_keys(self) -> None:
        """Read on until each named key has had a value, which tells its type."""

        def found_all() -> bool:
            found = (steps for steps, example in self._examples.items() if example is not None)
            return self._named <= set(map(_plain_title, found))

        if found_all():
            return
        for lines in blocks_of(self._path, min_bytes=1):
            for line in as_text(lines.text).split("\n"):
                self._note(_fields(line), all_keys=False)
            if found_all():
                return

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        spellings = Counter(map(plain, self.header))
        for position in positions:
            key = self.header[position]
            if spellings[plain(key)] > 1:
                raise ShardwrightError(f"{self._path} spells the key '{key}' in several ways")
        wanted = [self._steps[position] for position in positions]
        for lines in blocks_of(self._path):
            yield Block(lines.progress, partial(self._parse, lines, wanted))

    def _type(self, wanted: list[tuple[str, ...]], above: tuple[str, ...] = ()) -> pa.DataType:
        """The type of the value that the keys `above` lead to, with only the `wanted` fields."""
        if above in wanted:
            is_list = isinstance(self._examples[above], list)
            return pa.list_(pa.string()) if is_list else pa.string()
        keys = dict.fromkeys(steps[len(above)] for steps in wanted if steps[: len(above)] == above)
        return pa.struct([(key, self._type(wanted, (*above, key))) for key in keys])

    def _parse(self, lines: Lines, wanted: list[tuple[str, ...]]) -> ColumnBatch:
        schema = pa.schema(self._type(wanted))
        text = pa.array([as_text(lines.text).encode()]).view(pa.string())
        texts = pc.split_pattern(text, "\n").flatten()
        non_blank = np.flatnonzero(pc.not_equal(pc.utf8_trim_whitespace(texts), ""))
        texts = texts.take(non_blank)
        quoted = pc.replace_substring_regex(texts, _TEXT_OR_BARE, r'"\1\2"')
        faults: dict[int, str] = {}
        table = pa.concat_tables([schema.empty_table(), *_tables(quoted, 0, schema, faults)])
        line_numbers = np.delete(non_blank, list(faults)) + lines.first
        fault = ""
        if faults:
            index, reason = next(iter(faults.items()))
            shown = texts[index].as_py()[:80]
            fault = f"line {non_blank[index] + lines.first}: {reason}, in {shown!r}"
        return ColumnBatch(
            [field_of(table[top].combine_chunks(), inner) for top, *inner in wanted],
            lambda row: f"line {line_numbers[row]}",
            malformed=len(faults),
            first_malformed=fault,
            unlisted=_other_keys(texts, [steps[0] for steps in self._steps]),
        )


@functools.lru_cache(maxsize=MAX_COLUMNS)
def _plain_title(steps: tuple[str, ...]) -> str:
    return plain(".".join(steps))


def _other_keys(lines: pa.Array, known: list[str]) -> tuple[str, ...]:
    """The first few keys of these lines that are not `known`, in the order of their appearance."""
    others: list[str] = []
    while len(lines) and len(others) < _OTHER_KEYS_LISTED:
        listed = {*known, *others}
        lines = lines.filter(pc.invert(pc.match_substring_regex(lines, _only_keys(listed))))
        for number, line in enumerate(lines, 1):
            if new := [key for key in _fields(line.as_py()) if key not in listed]:
                others += new
                lines = lines[number:]
                break
        else:
            break
    return tuple(others[:_OTHER_KEYS_LISTED])


def _only_keys(keys: set[str]) -> str:
    """A regex for an object with no other keys, which spares most lines a parse in Python.

    Outside of strings and inner objects, it takes a colon only after one of the keys.
    """
    inner = rf'\{{(?:[^"{{}}]|{_STRING})*\}}'
    for _ in range(2):  # lines that nest deeper do not match, and are parsed
        inner = rf'\{{(?:[^"{{}}]|{_STRING}|{inner})*\}}'
    spellings = {json.dumps(key, ensure_ascii=flag) for key in keys for flag in (True, False)}
    key = "|".join(map(re.escape, sorted(spellings)))
    return rf'^\s*\{{(?:[^"{{}}:]|(?:{key})\s*:|{_STRING}|{inner})*\}}\s*$'


def _fields(line: str) -> dict[str, object]:
    """The object on a line, or an empty one if the line holds anything else."""
    try:
        value = _DECODER.decode(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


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
