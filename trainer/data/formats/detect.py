"""Chooses a file's reader by its content."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardwright.conf.data_schema import ClickFiles, InteractionData, TableData
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.formats import criteo
from shardwright.trainer.data.formats.columnar import Columnar, Delta, Feather, Parquet
from shardwright.trainer.data.formats.delimited import Delimited, first_rows, too_wide
from shardwright.trainer.data.formats.folders import is_delta_commit
from shardwright.trainer.data.formats.json_lines import JsonLines
from shardwright.trainer.data.formats.lines import head_of
from shardwright.trainer.data.formats.names import plain
from shardwright.trainer.data.formats.partitioned import Partitioned
from shardwright.trainer.data.formats.source import MAX_COLUMNS, Source, reading

_REFUSED = {
    b"PK\x03\x04": "a zip or Excel file: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel file: save it as CSV",
    b"FEA1": "in Feather's first version: save it again, in the second",
    b"\x93NUMPY": "a NumPy file: data=criteo reads NAME_dense.npy with its companions",
}


def open_source(
    path: Path,
    config: ClickFiles | InteractionData,
    expected_names: Sequence[str],
    partition: Mapping[str, str],
    *,
    vectors: bool,
) -> Source:
    """A reader for the file, and for the columns that its `partition` folders give it.

    The `expected_names` of columns tell a header from a title line, and are looked for where a
    file does not list them: inside objects, and on the later lines of JSON. With `vectors`, lists
    of floats are expected to be long, and are read in blocks of fewer rows.
    """
    in_file = [name for name in expected_names if plain(name) not in map(plain, partition)]
    with reading(path):
        source = _open(path, config, in_file)
    if vectors and isinstance(source, Columnar):
        source.expect_vectors()
    if partition and source.header:
        source = Partitioned(source, partition)
    if len(source.header) > MAX_COLUMNS:
        raise too_wide(path)
    return source


def _open(
    path: Path, config: ClickFiles | InteractionData, expected_names: Sequence[str]
) -> Source:
    if config.name == "criteo" and path.name.endswith("_dense.npy"):
        return criteo.Arrays(path)
    if is_delta_commit(path):
        return Delta(path, expected_names)
    with path.open("rb") as file:
        magic = file.read(6)
    if magic.startswith(b"PAR1"):
        return Parquet(path, expected_names)
    if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return Feather(path, expected_names, stream=magic != b"ARROW1")
    for start, kind in _REFUSED.items():
        if magic.startswith(start):
            raise ShardwrightError(f"{path} is {kind}")
    head = head_of(path)
    if re.match(r'\s*(\{|\[\s*\{|.*\n\{")', head):
        json_lines = JsonLines(path, head, expected_names)
        if not json_lines.header:
            raise ShardwrightError(f"{path} is not JSON Lines, which has one object on each line")
        return json_lines
    return _open_delimited(path, head, config, expected_names)


def _open_delimited(
    path: Path, head: str, config: ClickFiles | InteractionData, expected_names: Sequence[str]
) -> Source:
    table_config = config if isinstance(config, TableData | InteractionData) else None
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
    has_header = set(map(plain, expected_names)) <= set(map(plain, with_header.header))
    if isinstance(table_config, InteractionData):  # a list of users may have a header of its own
        return with_header if has_header else Delimited.with_names(path, rows, names)
    labels = table_config.labels
    if labels[0] not in expected_names:  # rows to score may have a header, or lack the labels
        if has_header:
            return with_header
        if len(with_header.header) < len(names):
            names = [name for name in names if name not in (*labels, table_config.weight)]
    return Delimited.with_names(path, rows, names)
