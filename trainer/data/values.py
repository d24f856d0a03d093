"""Turns a column, as read, into labels, numbers, ids or lists of ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_TRUE = r"^(\+?1([.,]0*)?(e[+-]?0+)?|true|t|yes|y)$"
_FALSE = r"^([+-]?0([.,]0*)?(e[+-]?0+)?|false|f|no|n)$"
_MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"])
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"


class BadValueError(Exception):
    """The value at `index` of a column is `problem`."""

    def __init__(self, column: pa.Array, bad: pa.Array, problem: str) -> None:
        self.index = pc.index(bad, True).as_py()
        value = str(column[self.index].as_py())[:60]
        super().__init__(f"is {value!r}, {problem}" if value else f"is empty, {problem}")


def as_text(column: pa.Array) -> pa.Array:
    """Without surrounding space, and empty where missing. What is not UTF-8 is Windows-1252."""
    try:
        text = column.cast(pa.large_string())
    except pa.ArrowInvalid:
        coded = column.dictionary_encode()
        words = [_decode(word) for word in coded.dictionary.to_pylist()]
        text = pa.array(words, pa.large_string()).take(coded.indices)
    return pc.utf8_trim_whitespace(text.fill_null(""))


def _decode(word: bytes) -> str:
    try:
        return word.decode()
    except UnicodeDecodeError:
        return word.decode("cp1252", "backslashreplace")


def as_labels(text: pa.Array) -> pa.Array:
    lowered = pc.ascii_lower(text)
    positive = pc.match_substring_regex(lowered, _TRUE)
    _refuse(
        text, pc.invert(pc.or_(positive, pc.match_substring_regex(lowered, _FALSE))), "not 0 or 1"
    )
    return positive.cast(pa.uint8())


def as_numbers(text: pa.Array, *, decimal_comma: bool, counts: bool) -> pa.Array:
    """sign(x) log(1 + |x|) in fp32, and NaN where missing."""
    if counts:
        grouped = pc.match_substring_regex(text, r"^-?[1-9]\d{0,2}\.\d{3}$")
        _refuse(text, grouped, "not a count (write it without thousands separators)")
    plain = pc.replace_substring(pc.ascii_lower(text), "\N{MINUS SIGN}", "-")
    if decimal_comma and pc.any(pc.match_substring(plain, ",")).as_py():
        _refuse(text, pc.match_substring(plain, "."), "in a column with decimal commas")
        plain = pc.replace_substring(plain, ",", ".")
    plain = pc.if_else(pc.is_in(plain, _MISSING), None, plain)
    problem = "not a number (write it without units or thousands separators)"
    _refuse(text, pc.invert(pc.match_substring_regex(plain, _NUMBER)), problem)
    numbers = plain.cast(pa.float64())
    _refuse(text, pc.is_inf(numbers), "too large")
    values = numbers.to_numpy(zero_copy_only=False)
    return pa.array((np.sign(values) * np.log1p(np.abs(values))).astype(np.float32))


def as_id_lists(column: pa.Array, separator: str) -> pa.Array:
    """Lists of ids, from Parquet lists or from separated text. Empty ids drop out."""
    lists = column if is_list(column) else pc.split_pattern(as_text(column), separator)
    ids = as_text(pc.list_flatten(lists))
    present = pc.not_equal(ids, "")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    kept = np.concatenate([[0], np.cumsum(present.to_numpy(zero_copy_only=False))])
    offsets = kept[np.concatenate([[0], np.cumsum(lengths)])]
    return pa.LargeListArray.from_arrays(offsets, ids.filter(present))


def is_list(column: pa.Array) -> bool:
    return isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)


def _refuse(text: pa.Array, bad: pa.Array, problem: str) -> None:
    if pc.any(bad).as_py():
        raise BadValueError(text, bad, problem)
