"""Turns a column, as read, into labels, numbers, ids or lists of ids."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MAX_IDS_A_SAMPLE = 100_000  # in one column

# With a type, since Arrow tries an import whenever it has to guess one.
EMPTY, _NULL = pa.scalar("", pa.string()), pa.scalar(None, pa.string())
MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"])
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"

_LABELS = {
    1: r"^(\+?1([.,]0*)?(e[+-]?0+)?|true|t|yes|y)$",
    0: r"^([+-]?0([.,]0*)?(e[+-]?0+)?|false|f|no|n)$",
    -1: r"^[-\x{2212}]1([.,]0*)?(e[+-]?0+)?$",
}
_ROUNDED = r"^\d([.,]\d+)?[eE]\+\d\d$"  # as a spreadsheet or a float leaves a long id


class BadValueError(Exception):
    """The `rows` of a column are `problem`."""

    def __init__(self, rows: NDArray[np.int64], problem: str) -> None:
        super().__init__(problem)
        self.rows = rows


class Ids(NamedTuple):
    words: pa.Array  # in the order of their first appearance
    codes: NDArray[np.int32]  # each id's place in `words`
    lengths: NDArray[np.int32] | None  # of each row's list, if it has one

    def refuse(self, bad_words: Any, problem: str) -> None:
        if np.any(bad_words):
            bad = np.flatnonzero(np.asarray(bad_words)[self.codes])
            if self.lengths is not None:
                bad = np.unique(np.searchsorted(self.lengths.cumsum(), bad, "right"))
            raise BadValueError(bad, problem)


def refuse(bad: Any, problem: str) -> None:
    if len(rows := np.flatnonzero(bad.fill_null(False) if isinstance(bad, pa.Array) else bad)):
        raise BadValueError(rows, problem)


def is_list(column: pa.Array) -> bool:
    return isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)


def as_text(column: pa.Array) -> pa.Array:
    """Without surrounding space, and empty where missing."""
    return pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(EMPTY))


def as_labels(column: pa.Array) -> NDArray[np.int8]:
    """1, 0 or -1."""
    coded = as_ids(column)
    lowered, labels = pc.ascii_lower(coded.words), np.full(len(coded.words), 2, np.int8)
    for label, pattern in _LABELS.items():
        labels[np.flatnonzero(pc.match_substring_regex(lowered, pattern))] = label
    coded.refuse(labels == 2, "not 0 or 1 (for ratings, set data.label_threshold)")
    return labels[coded.codes]


def as_numbers(column: pa.Array, *, decimal_comma: bool = False) -> NDArray[np.float64]:
    """NaN where missing."""
    numbers = None
    if not decimal_comma:
        with contextlib.suppress(pa.ArrowException):  # most columns need none of the care below
            text = pa.types.is_string(column.type)
            present = pc.if_else(pc.equal(column, EMPTY), _NULL, column) if text else column
            numbers = present.cast(pa.float64(), safe=False)
    if numbers is None:
        plain = pc.replace_substring(pc.ascii_lower(as_text(column)), "\N{MINUS SIGN}", "-")
        if decimal_comma and pc.any(pc.match_substring(plain, ",")).as_py():
            refuse(pc.match_substring(plain, "."), "in a column with decimal commas")
            plain = pc.replace_substring(plain, ",", ".")
        plain = pc.if_else(pc.is_in(plain, MISSING), None, plain)
        problem = "not a number (write it without units or thousands separators)"
        refuse(pc.invert(pc.match_substring_regex(plain, NUMBER)), problem)
        numbers = plain.cast(pa.float64())
    values: NDArray[np.float64] = numbers.to_numpy(zero_copy_only=False)
    refuse(np.isinf(values), "too large")
    return values


def as_ids(column: pa.Array, separator: str | None = None) -> Ids:
    """With a separator, or from lists, a row has any number of ids, and empty ones drop out."""
    lengths = None
    if separator or is_list(column):
        lists = column if is_list(column) else pc.split_pattern(as_text(column), separator)
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int32)
        refuse(lengths > MAX_IDS_A_SAMPLE, f"over the limit of {MAX_IDS_A_SAMPLE:,} ids a sample")
        column = pc.list_flatten(lists)
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    coded = column.dictionary_encode(null_encoding="encode")
    ids = Ids(canonical(coded.dictionary), coded.indices.to_numpy(), lengths)
    if holds(ids.words, b"+"):
        ids.refuse(pc.match_substring_regex(ids.words, _ROUNDED), "an id that has lost digits")
    if lengths is None:
        return ids
    filled = np.asarray(pc.not_equal(ids.words, EMPTY))
    present, renumbered = filled[ids.codes], np.cumsum(filled, dtype=np.int32) - 1
    kept = np.concatenate([[0], np.cumsum(present)])[np.concatenate([[0], np.cumsum(lengths)])]
    return Ids(ids.words.filter(filled), renumbered[ids.codes[present]], np.diff(kept).astype("i4"))


def canonical(words: pa.Array) -> pa.Array:
    """As text. Where a column has gaps, pandas saves the id 260 as 260.0."""
    if pa.types.is_floating(words.type):
        exact = 2.0 ** (np.finfo(words.type.to_pandas_dtype()).nmant + 1)
        whole = pc.and_(pc.equal(pc.floor(words), words), pc.less(pc.abs(words), exact))
        integers = pc.if_else(whole, words, None).cast(pa.int64()).cast(pa.string())
        return as_text(pc.coalesce(integers, words.cast(pa.string())))
    words = as_text(words)
    if holds(words, b"."):
        words = pc.replace_substring_regex(words, r"^(-?\d+)\.0$", r"\1")
    return words


def holds(words: pa.Array, part: bytes) -> bool:
    """Far faster than a search of each word."""
    return part in bytes(words.buffers()[2] or b"")
