"""Finds vectors, and ids with weights, in the first rows of a column."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.conf.data_schema import ColumnOverride, TableData
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.encode import values
from shardwright.trainer.data.click.encode.canonical import EMPTY, as_text, computable
from shardwright.trainer.data.click.encode.lists import has_nested_items, is_list
from shardwright.trainer.data.click.encode.number_lists import id_items, number_items
from shardwright.trainer.data.click.encode.sample import Sample
from shardwright.trainer.data.click.recipe import Roles
from shardwright.trainer.data.click.resolving import separator_of
from shardwright.trainer.data.click.rules import Rules
from shardwright.trainer.data.formats.source import MAX_COLUMNS

_CELLS = 2**10  # of a column, by which it is judged
_ITEMS = 2**16
_WHOLE = r"^-?\d+$"
_PAIR = r"^.+:\s*[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?$"
_PAIR_WITH_FRACTION = r":[^:]*([.,]\d|e-\d)[^:]*$"
_TIME = r"\d\d:\d\d:\d\d"


def with_list_forms(
    roles: Roles, columns: dict[str, list[pa.Array]], config: TableData, rules: Rules
) -> tuple[Roles, dict[str, str]]:
    """The roles with `vectors` and `weighted`, and for the summary why a column is weighted.

    `columns` has the first rows of the numeric and multi-valued columns, in chunks.
    """
    vectors = []
    for name in roles.numeric:
        lengths = _lengths(
            _first_cells(columns.get(name, []), rules), separator_of(name, config, rules)
        )
        if len(lengths):
            width = int(np.bincount(lengths).argmax())
            if width > MAX_COLUMNS:
                raise ShardwrightError(
                    f"'{name}' holds vectors of {width:,} numbers, and the limit is "
                    f"{MAX_COLUMNS:,}. Shorten them, or leave the column out."
                )
            vectors.append((name, width))
    weighted = []
    choices = {}
    for name in roles.multi_valued:
        override = config.per_column.get(name, ColumnOverride())
        if override.weighted:
            weighted.append(name)
        elif override.weighted is None and not override.weights:
            cells = _first_cells(columns.get(name, []), rules)
            if _has_weights(cells, separator_of(name, config, rules), rules):
                weighted.append(name)
                choices[name] = "weighted ids, since the cells hold id:weight pairs"
    return replace(roles, weighted=tuple(weighted), vectors=tuple(vectors)), choices


def looks_like_vectors(chunks: list[pa.Array], separator: str, rules: Rules) -> bool:
    """Whether a column's lists have one length, and numbers that cannot be ids."""
    cells = _first_cells(chunks, rules)
    lengths = _lengths(cells, separator)
    if not len(lengths) or np.bincount(lengths).max() < 0.99 * len(lengths):
        return False
    items = Sample([number_items(cells, separator).flat[:_ITEMS]], rules)
    if items.share(values.NUMBER + r"|^-?\d+,\d+$") < 0.99:
        return False
    are_flags = items.share(r"^[01]$") == 1 and lengths[0] > 2
    return bool(are_flags or items.share(_WHOLE) < 0.99)


def _first_cells(chunks: list[pa.Array], rules: Rules) -> pa.Array:
    """The first cells that are not empty, if they are text or lists."""
    for chunk in chunks:
        cells = computable(chunk, rules).drop_null()
        if cells.type in (pa.string(), pa.large_string()):
            cells = as_text(cells.filter(pc.not_equal(cells, EMPTY))[:_CELLS])
        elif is_list(cells) and not pa.types.is_map(cells.type):
            cells = cells.filter(pc.greater(pc.list_value_length(cells), 0))
        elif not is_list(cells):
            continue
        if len(cells):
            return cells[:_CELLS]
    return pa.array([], pa.string())


def _lengths(cells: pa.Array, separator: str) -> np.ndarray:
    """The lengths of the cells that have items, if most cells are lists of single values."""
    if is_list(cells):
        are_lists = not has_nested_items(cells)
    else:  # (1,234) is how accountants write a negative number
        marks = pc.match_substring_regex(cells, rf"^[\[{{]|^\(.*, |{re.escape(separator)}")
        are_lists = marks.true_count > len(cells) / 2
    if not are_lists:
        return np.empty(0, int)
    lengths = number_items(cells, separator).lengths
    return lengths[lengths > 0]


def _has_weights(cells: pa.Array, separator: str, rules: Rules) -> bool:
    """Whole numbers after a colon are not enough, since ids such as genre:12 are common."""
    if pa.types.is_map(cells.type):
        return True
    if has_nested_items(cells):
        return False
    items = as_text(computable(id_items(cells, separator, rules).flat[:_ITEMS], rules))
    items = items.filter(pc.not_equal(items, EMPTY))

    def count(pattern: str) -> int:
        return int(pc.match_substring_regex(items, pattern, ignore_case=True).true_count)

    are_pairs = count(_PAIR) >= 0.9 * len(items) and not count(_TIME)
    return are_pairs and count(_PAIR_WITH_FRACTION) > 0.05 * len(items)
