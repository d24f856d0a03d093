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


def open_source(path: Path, config: ClickFiles, expected_names: Sequence[str]) -> Source:
    """A reader for the file. The `expected_names` of columns tell its header from a title line."""
    with reading(path):
        source = _open(path, config, expected_names)
    if len(source.header) > MAX_COLUMNS:
        raise too_wide(path)
    return source


def _open(path: Path, config: ClickFiles, expected_names: Sequence[str]) -> Source:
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
        json_lines = JsonLines(path, head)
        if not json_lines.header:
            raise ShardwrightError(f"{path} is not JSON Lines, which has one object on each line")
        return json_lines
    return _open_delimited(path, head, config, expected_names)


def _open_delimited(
    path: Path, head: str, config: ClickFiles, expected_names: Sequence[str]
) -> Source:
    table_config = config if isinstance(config, TableData) else None
    rows = first_rows(path, head, table_config.separator if table_config else None)
    if not rows:
        if head.replace(",", "").replace(";", "").strip():
            raise ShardwrightError(f"{path} starts with too many blank lines")
        return Delimited(path, [])
    if config.name == "criteo":
        return criteo.raw_text(path, rows)
    with_header = Delimited.with_header(path, rows, expected_names)
    if not (table_config and table_config.columns):
        return with_header
    names: Sequence[str] = table_config.columns
    if (
        table_config.label not in expected_names
    ):  # rows to score may have a header, or lack the label
        if set(map(plain, expected_names)) <= set(map(plain, with_header.header)):
            return with_header
        if len(with_header.header) < len(names):
            names = [
                name for name in names if name not in (table_config.label, table_config.weight)
            ]
    return Delimited.with_names(path, rows, names)
