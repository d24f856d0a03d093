"""Cells with several ids. `tasks/click/standalone/` splits them alike, in plain Python."""

import ast
import json
import re

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.trainer.data.click.encode.canonical import as_text, holds
from shardwright.trainer.data.click.rules import Rules

# As JSON, Python, NumPy, Spark and PostgreSQL print a list, a set or a tuple.
PRINTED_LIST = r"""(?s)^(\[.*\]|\{.*\}|\(['"0-9-].*,.*\)|\(\))$"""

_ITEM = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,\s][^,]*""", re.DOTALL)
_NULLS = {"null", "NULL", "None"}


def is_list(column: pa.Array) -> bool:
    return isinstance(
        column,
        pa.ListArray
        | pa.LargeListArray
        | pa.FixedSizeListArray
        | pa.ListViewArray
        | pa.LargeListViewArray,
    )


def has_nested_items(column: pa.Array) -> bool:
    """Whether the column holds maps, or lists of more than single values."""
    kind = column.type
    return bool(pa.types.is_map(kind) or (is_list(column) and pa.types.is_nested(kind.value_type)))


def as_lists(column: pa.Array, separator: str, rules: Rules) -> pa.Array:
    """Each cell as a list: it is one already, is a printed one, or is split at `separator`."""
    if is_list(column):
        return column
    cells = as_text(column)
    may_be_printed = rules.printed_lists and any(holds(cells, mark) for mark in (b"[", b"{", b"("))
    if not may_be_printed:
        return pc.split_pattern(cells, separator)
    printed = are_printed_lists(cells, separator)
    coded = pc.if_else(printed, cells, None).dictionary_encode()
    items = [_items(cell, separator) for cell in coded.dictionary.to_pylist()]
    parsed = pa.array(items, pa.list_(pa.string())).take(coded.indices)
    return pc.if_else(printed, parsed, pc.split_pattern(cells, separator))


def are_printed_lists(cells: pa.Array, separator: str) -> pa.Array:
    """A mask of the cells. `[a]|[b]` is no printed list, but two ids."""
    several = pc.match_substring_regex(cells, rf"[\]}})]{re.escape(separator)}[\[{{(]")
    return pc.and_not(pc.match_substring_regex(cells, PRINTED_LIST), several)


def _items(cell: str, separator: str) -> list[str]:
    inside = cell[1:-1]
    if re.fullmatch(r"[-0-9.\s]*", inside):  # NumPy puts only spaces between numbers
        return inside.split()
    items = []
    for item in _ITEM.findall(inside):
        if len(item) > 1 and item[0] == item[-1] and item[0] in "'\"":
            items.append(_unquoted(item))
        elif item.strip() not in _NULLS:
            items += item.split(separator)
    return items


def _unquoted(item: str) -> str:
    """The text of a string as JSON or Python writes it."""
    if "\\" in item:
        for parse in (json.loads, ast.literal_eval):
            try:
                return str(parse(item))
            except (ValueError, SyntaxError):
                continue
    return item[1:-1]
