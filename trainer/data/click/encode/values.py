"""Turns a column, as read, into numbers, ids or lists of ids."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.trainer.data.click.encode.canonical import (
    EMPTY,
    as_text,
    canonical,
    computable,
    holds,
)
from shardwright.trainer.data.click.encode.lists import as_lists
from shardwright.trainer.data.click.rules import Rules

MAX_IDS_A_SAMPLE = 100_000  # in one column
LARGEST = float(np.finfo(np.float32).max)

_NULL = pa.scalar(None, pa.string())
MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"])
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"

_ROUNDED = r"^\d([.,]\d+)?[eE]\+\d\d$"  # as a spreadsheet or a float leaves a long id


class BadValueError(Exception):
    """The values in these `rows` of a column are bad. `problem` ends "the value is ..."."""

    def __init__(self, rows: NDArray[np.int64], problem: str) -> None:
        super().__init__(problem)
        self.rows = rows

    def describe(self, column: str, cell: pa.Scalar) -> str:
        """As in `'age' is 'ten', not a number`, for the `cell` of one of the bad rows."""
        value = cell.as_py()
        shown = "empty" if value in (None, "") else repr(str(value)[:60])
        return f"'{column}' is {shown}, {self}"


class Ids(NamedTuple):
    """A column of ids, dictionary-encoded."""

    dictionary: pa.Array  # [distinct], as text, in the order of their first appearance
    codes: NDArray[np.int32]  # [ids], each id's index in `dictionary`
    lengths: NDArray[np.int32] | None  # [rows], of each row's list, if rows have lists
    weights: NDArray[np.float64] | None = None  # [ids]

    def refuse(self, bad_entries: Any, problem: str) -> None:
        """Raise for the rows with an id that the mask `bad_entries` [distinct] marks, if any."""
        if np.any(bad_entries):
            bad = np.flatnonzero(np.asarray(bad_entries)[self.codes])
            if self.lengths is not None:
                bad = rows_of(bad, self.lengths)
            raise BadValueError(bad, problem)


def rows_of(items: NDArray[np.int64], lengths: NDArray[Any]) -> NDArray[np.int64]:
    """The rows that hold these items, of lists with `lengths` [rows] laid end to end."""
    return np.unique(np.searchsorted(lengths.cumsum(), items, "right"))


def refuse(bad: Any, problem: str) -> None:
    """Raise for the rows that the mask `bad` [rows] marks, if any."""
    if isinstance(bad, pa.Array):
        bad = bad.fill_null(False)
    rows = np.flatnonzero(bad)
    if len(rows):
        raise BadValueError(rows, problem)


def as_numbers(column: pa.Array, *, decimal_comma: bool = False) -> NDArray[np.float64]:
    """[rows] numbers, NaN where missing."""
    numbers = None
    if not decimal_comma:
        with contextlib.suppress(pa.ArrowException):  # most columns need none of the care below
            is_text = pa.types.is_string(column.type)
            present = pc.if_else(pc.equal(column, EMPTY), _NULL, column) if is_text else column
            numbers = present.cast(pa.float64(), safe=False)
    if numbers is None:
        cleaned = pc.replace_substring(pc.ascii_lower(as_text(column)), "\N{MINUS SIGN}", "-")
        if decimal_comma and pc.any(pc.match_substring(cleaned, ",")).as_py():
            refuse(pc.match_substring(cleaned, "."), "in a column with decimal commas")
            cleaned = pc.replace_substring(cleaned, ",", ".")
        cleaned = pc.if_else(pc.is_in(cleaned, MISSING), None, cleaned)
        for word, digit in (("true", "1"), ("false", "0")):  # as a boolean column casts
            if holds(cleaned, word.encode()):
                cleaned = pc.if_else(pc.equal(cleaned, word), digit, cleaned)
        problem = "not a number (write it without units or thousands separators)"
        refuse(pc.invert(pc.match_substring_regex(cleaned, NUMBER)), problem)
        numbers = cleaned.cast(pa.float64())
    values: NDArray[np.float64] = numbers.to_numpy(zero_copy_only=False)
    refuse(np.isinf(values), "too large")
    return values


def as_ids(
    column: pa.Array,
    rules: Rules,
    separator: str | None = None,
    weights: NDArray[np.float64] | None = None,
) -> Ids:
    """With a separator, a row has any number of ids, and empty ones drop out with their weights."""
    lengths = None
    if separator:
        lists = as_lists(column, separator, rules)
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int32)
        refuse(lengths > MAX_IDS_A_SAMPLE, f"over the limit of {MAX_IDS_A_SAMPLE:,} ids a sample")
        column = pc.list_flatten(lists)
        if rules.by_value:
            column = computable(column, rules)
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    elif pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    coded = column.dictionary_encode(null_encoding="encode")
    ids = Ids(canonical(coded.dictionary, rules), coded.indices.to_numpy(), lengths)
    if holds(ids.dictionary, b"+"):
        ids.refuse(pc.match_substring_regex(ids.dictionary, _ROUNDED), "an id that has lost digits")
    if lengths is None:
        return ids
    non_empty = np.asarray(pc.not_equal(ids.dictionary, EMPTY))  # [distinct]
    new_codes = np.cumsum(non_empty, dtype=np.int32) - 1  # [distinct]
    kept = non_empty[ids.codes]  # [ids]
    kept_before = np.concatenate([[0], np.cumsum(kept)])  # [ids + 1]
    row_offsets = np.concatenate([[0], np.cumsum(lengths)])  # [rows + 1]
    return Ids(
        dictionary=ids.dictionary.filter(non_empty),
        codes=new_codes[ids.codes[kept]],
        lengths=np.diff(kept_before[row_offsets]).astype(np.int32),
        weights=None if weights is None else weights[kept],
    )
