"""Cells with several numbers: vectors, and the weights of ids.

`tasks/click/standalone/` reads them alike, in plain Python.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.trainer.data.click.encode import values
from shardwright.trainer.data.click.encode.canonical import EMPTY, as_text, computable
from shardwright.trainer.data.click.encode.lists import as_lists, is_list
from shardwright.trainer.data.click.recipe import IdColumn, Vector
from shardwright.trainer.data.click.rules import Rules

_PAIR = r"(?s)^(?P<id>.*):(?P<weight>[^:]*)$"


class Items(NamedTuple):
    """A column of lists, laid end to end."""

    flat: pa.Array
    lengths: NDArray[Any]  # [rows]

    def numbers(self, rules: Rules, problem: str, *, decimal_comma: bool) -> NDArray[np.float64]:
        """[items], NaN where missing. An item that is no number is refused with `problem`."""
        try:
            return values.as_numbers(computable(self.flat, rules), decimal_comma=decimal_comma)
        except values.BadValueError as error:
            raise values.BadValueError(values.rows_of(error.rows, self.lengths), problem) from None

    def as_lists(self) -> pa.Array:
        return pa.ListArray.from_arrays(np.concatenate([[0], self.lengths.cumsum()]), self.flat)


def _flattened(lists: pa.Array) -> Items:
    return Items(pc.list_flatten(lists), pc.list_value_length(lists).fill_null(0).to_numpy())


def number_items(column: pa.Array, separator: str) -> Items:
    """The items of lists, of 1|2, or of printed lists. A cell that is missing has none."""
    if is_list(column):
        return _flattened(column)
    cells = as_text(column)
    is_printed = pc.match_substring_regex(cells, r"^[\[{(]")
    inside = pc.utf8_trim(pc.if_else(is_printed, cells, EMPTY), "[]{}()")
    inside = pc.ascii_trim_whitespace(pc.replace_substring(inside, ",", " "))
    is_empty = pc.if_else(
        is_printed, pc.equal(inside, EMPTY), pc.is_in(pc.ascii_lower(cells), values.MISSING)
    )
    separated = pc.split_pattern(pc.if_else(is_printed, EMPTY, cells), separator)
    lists = pc.if_else(is_printed, pc.ascii_split_whitespace(inside), separated)
    return _flattened(pc.if_else(is_empty, None, lists))


def id_items(column: pa.Array, separator: str, rules: Rules) -> Items:
    """The items of a multi-valued column. An empty cell has none."""
    lists = as_lists(column, separator, rules)
    if not is_list(column):
        lists = pc.if_else(pc.equal(as_text(column), EMPTY), None, lists)
    return _flattened(lists)


def as_vectors(
    column: pa.Array, vector: Vector, rules: Rules, *, decimal_comma: bool
) -> NDArray[np.float64]:
    """[width, rows] numbers. A row without a vector has NaN throughout."""
    items = number_items(column, vector.separator)
    problem = f"not a vector of {vector.width:,} numbers"
    present = items.lengths > 0
    values.refuse(present & (items.lengths != vector.width), problem)
    vectors = np.full((len(column), vector.width), np.nan)
    numbers = items.numbers(rules, problem, decimal_comma=decimal_comma)
    vectors[present] = numbers.reshape(-1, vector.width)
    return vectors.T


def as_weighted_ids(
    columns: dict[str, pa.Array], feature: IdColumn, rules: Rules, *, decimal_comma: bool
) -> values.Ids:
    """The ids of a feature, with weights from another column, from a map, or from a:0.5|b:2."""
    assert feature.separator
    column = columns[feature.column]
    problem = "with a weight that is no number"
    if feature.weight_column:
        ids = id_items(column, feature.separator, rules)
        weights = number_items(columns[feature.weight_column], feature.separator)
        where = f" in '{feature.weight_column}'"
        values.refuse(ids.lengths != weights.lengths, f"with another count of weights{where}")
        problem += where
    elif pa.types.is_map(column.type):
        entry = pa.struct([column.type.key_field, column.type.item_field])
        entries, lengths = _flattened(column.cast(pa.list_(entry)))
        ids, weights = (Items(part, lengths) for part in entries.flatten())
    else:
        problem = (
            "not id:weight pairs (if the colon is part of an id, set "
            f"+data.per_column.{feature.column}.weighted=false)"
        )
        ids, weights = _split_pairs(id_items(column, feature.separator, rules), rules, problem)
    numbers = weights.numbers(rules, problem, decimal_comma=decimal_comma)
    result = values.as_ids(ids.as_lists(), rules, feature.separator, numbers)
    assert result.weights is not None and result.lengths is not None
    _refuse_items(~(abs(result.weights) <= values.LARGEST), result.lengths, problem)
    return result


def _split_pairs(items: Items, rules: Rules, problem: str) -> tuple[Items, Items]:
    """The ids and the weights, on either side of the last colon. Without one, the weight is 1."""
    texts = as_text(computable(items.flat, rules))
    ids, weights = pc.extract_regex(texts, _PAIR).flatten()
    _refuse_items(pc.equal(ids, EMPTY).fill_null(False), items.lengths, problem)
    ids = pc.coalesce(ids, texts)
    return Items(ids, items.lengths), Items(weights.fill_null("1"), items.lengths)


def _refuse_items(bad: Any, lengths: NDArray[Any], problem: str) -> None:
    """Raise for the rows with an item that the mask `bad` [items] marks, if any."""
    items = np.flatnonzero(bad)
    if len(items):
        raise values.BadValueError(values.rows_of(items, lengths), problem)
