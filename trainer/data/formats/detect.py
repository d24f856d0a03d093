"""Chooses a file's reader by its content."""

import re
from collections.abc import Sequence
from pathlib import Path

from shardwright.conf.schema import ClickFiles, TableData
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.formats import criteo
from shardwright.trainer.data.formats.delimited import Delimited, first_rows, too_wide
from shardwright.trainer.data.formats.json_lines import JsonLines
from shardwright.trainer.data.formats.lines import head_of
from shardwright.trainer.data.formats.parquet import Parquet
from shardwright.trainer.data.formats.source import MAX_COLUMNS, Source, plain, reading

_REFUSED = {
    b"PK\x03\x04": "a zip or Excel file: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel file: save it as CSV",
    b"\x93NUMPY": "a NumPy file: data=criteo reads NAME_dense.npy with its companions",
}


def open_source(path: Path, config: ClickFiles, wanted: Sequence[str]) -> Source:
    """`wanted` are names that the header should have, by which it is told from a title."""
    with reading(path):
        source = _open(path, config, wanted)
    if len(source.header) > MAX_COLUMNS:
        raise too_wide(path)
    return source


def _open(path: Path, config: ClickFiles, wanted: Sequence[str]) -> Source:
    if config.name == "criteo" and path.name.endswith("_dense.npy"):
        return criteo.Arrays(path)
    with path.open("rb") as file:
        magic = file.read(6)
    if magic.startswith(b"PAR1"):
        return Parquet(path)
    for start, kind in _REFUSED.items():
        if magic.startswith(start):
            raise ShardwrightError(f"{path} is {kind}")
    head = head_of(path)
    if re.match(r'\s*(\{|\[\s*\{|.*\n\{")', head):
        if not (lines := JsonLines(path, head)).header:
            raise ShardwrightError(f"{path} is not JSON Lines, which has one object on each line")
        return lines
    own = config if isinstance(config, TableData) else None
    if not (rows := first_rows(path, head, own.separator if own else None)):
        if head.replace(",", "").replace(";", "").strip():
            raise ShardwrightError(f"{path} starts with too many blank lines")
        return Delimited(path, [])
    if config.name == "criteo":
        return criteo.raw_text(path, rows)
    titled = Delimited.with_header(path, rows, wanted)
    if not (own and own.columns):
        return titled
    names: Sequence[str] = own.columns
    if own.label not in wanted:  # rows to score may have a header, or lack the label
        if set(map(plain, wanted)) <= set(map(plain, titled.header)):
            return titled
        if len(titled.header) < len(names):
            names = [name for name in names if name not in (own.label, own.weight)]
    return Delimited.with_names(path, rows, names)
