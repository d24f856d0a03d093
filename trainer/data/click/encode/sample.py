"""The first rows of the files, by which the columns are judged."""

import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.conf.data_schema import TableData
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.encode import values
from shardwright.trainer.data.click.encode.canonical import canonical, computable
from shardwright.trainer.data.click.encode.parsing import SKIPPING_ADVICE
from shardwright.trainer.data.click.rules import Rules
from shardwright.trainer.data.formats.names import plain
from shardwright.trainer.data.formats.source import Source, find_columns, reading

_SAMPLE_ROWS = 2**18
_SAMPLE_CELLS = 2**21
_SAMPLE_FILES = 64
_SAMPLE_BYTES = 2**27  # which vectors reach in a few thousand rows

_INDEX = r"|unnamed:_\d+|__index_level_\d+__|_index_level_\d+_"


def is_index(title: str) -> bool:
    """Whether a column is a data frame's index, saved along with the data."""
    return re.fullmatch(_INDEX, plain(title)) is not None


def first_rows(
    sources: list[tuple[Path, Source]], config: TableData, rules: Rules
) -> tuple[Path, dict[str, list[pa.Array]]]:
    """The first file that has rows, and the first rows of its columns that have no role yet.

    A column comes in chunks, whose types may differ as their files' do.
    """
    taken = dict.fromkeys(config.labels, "data.label")
    if config.weight:
        taken[config.weight] = "data.weight"
    if config.time and config.time not in config.per_column:
        taken[config.time] = "data.time"
    for name, override in config.per_column.items():
        if override.weights:
            taken[override.weights] = f"data.per_column.{name}.weights"
    columns: dict[str, list[pa.Array]] = {}
    first_path = None
    rows = size = 0
    for files_read, (path, source) in enumerate(sources, 1):
        # Only the first file must have the ignored columns, which shows a mistyped name.
        ignored = {} if first_path else dict.fromkeys(config.ignore, "data.ignore")
        assigned = find_columns(path, source, taken | ignored)
        unassigned = {
            position: title.strip()
            for position, title in enumerate(source.header)
            if position not in assigned and not is_index(title) and title not in source.unusable
        }
        if first_path:
            spelled = {plain(name): name for name in columns}
            unassigned = {
                position: name if name in columns else spelled[plain(name)]
                for position, name in unassigned.items()
                if plain(name) in spelled
            }
        limit = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(1, len(columns or unassigned)))
        with reading(path):
            # The label is read too, so that there is always a column to count rows in.
            for block in source.blocks([*unassigned, assigned[0]]):
                batch = block.parse()
                if batch.malformed and not config.skip_malformed:
                    raise ShardwrightError(f"{path}, {batch.first_malformed}{SKIPPING_ADVICE}")
                if not len(batch.columns[0]):
                    break
                first_path = first_path or path
                for name, column in zip(unassigned.values(), batch.columns, strict=False):
                    chunk = column[: limit - rows] if rules.by_value else column
                    columns.setdefault(name, []).append(chunk)
                rows += len(batch.columns[0])
                size += sum(column.nbytes for column in batch.columns)
                is_full = rows >= limit or (rules.numbers_in_lists and size >= _SAMPLE_BYTES)
                if is_full or not rules.by_value:  # the first rules saw one block
                    return first_path, columns
        if first_path and files_read >= _SAMPLE_FILES:
            break
    if first_path is None:
        raise ShardwrightError(f"data.path: {sources[0][0]} holds no rows")
    return first_path, columns


def first_block(
    sources: list[tuple[Path, Source]], names: dict[str, str]
) -> dict[str, list[pa.Array]]:
    """The first block that has rows, of these columns. `names` has the config key of each."""
    for path, source in sources if names else ():
        with reading(path):
            for block in source.blocks(find_columns(path, source, names)):
                columns = block.parse().columns
                if len(columns[0]):
                    return {name: [column] for name, column in zip(names, columns, strict=True)}
    return {}


class Sample:
    """A column's values that are not missing, as lower-case ids."""

    def __init__(self, chunks: list[pa.Array], rules: Rules) -> None:
        spellings: list[pa.Array] = []
        codes = []  # each row's index among the spellings of all chunks
        for _, alike in groupby(chunks, key=lambda chunk: chunk.type):
            column = computable(pa.concat_arrays(list(alike)), rules)
            if pa.types.is_null(column.type):
                continue
            coded = column.dictionary_encode(null_encoding="encode")
            codes.append(coded.indices.to_numpy() + sum(map(len, spellings)))
            spellings.append(pc.utf8_lower(canonical(coded.dictionary, rules)))
        text = pa.chunked_array(spellings, pa.string()).combine_chunks()
        ids = pc.if_else(pc.is_in(text, values.MISSING), None, text).dictionary_encode()
        by_row = ids.indices.fill_null(-1).to_numpy()[np.concatenate([np.empty(0, int), *codes])]
        self.distinct = ids.dictionary
        self.codes = by_row[by_row >= 0]  # each value's index in `distinct`, in the rows' order
        self.counts = np.bincount(self.codes, minlength=len(self.distinct))

    def share(self, pattern: str) -> float:
        """The fraction of the values that match."""
        return self.share_of(pc.match_substring_regex(self.distinct, pattern))

    def share_of(self, mask: pa.Array) -> float:
        """The fraction of the values that a mask over `distinct` marks."""
        return float(self.counts[np.flatnonzero(mask)].sum() / max(1, len(self.codes)))
