"""From a value of any Arrow type to the text that is its id."""

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.trainer.data.click.rules import Rules

# With a type, since Arrow tries an import whenever it has to guess one.
EMPTY = pa.scalar("", pa.string())

_UUID_BYTES = 16
_WIDER = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary(), pa.float16(): pa.float32()}


def canonical(values: pa.Array, rules: Rules) -> pa.Array:
    """The id of each value. A missing value's is the empty text."""
    values = computable(values, rules)
    if pa.types.is_integer(values.type):
        return values.cast(pa.string()).fill_null(EMPTY)
    if pa.types.is_floating(values.type):  # as pandas saves ids where a column has gaps
        exact = 2.0 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
        whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), exact))
        integers = pc.if_else(whole, values, None).cast(pa.int64()).cast(pa.string())
        values = pc.coalesce(integers, values.cast(pa.string()))
    ids = as_text(values)
    characters = bytes(ids.buffers()[2] or b"")
    for marker, pattern, replacement in rules.rewrites:
        # One byte is found many times as fast as several.
        if ord(marker[0]) in characters and marker.encode() in characters:
            matches = pc.match_substring_regex(ids, pattern)  # much quicker than to replace
            if matches.true_count:
                rewritten = pc.replace_substring_regex(ids.filter(matches), pattern, replacement)
                ids = pc.replace_with_mask(ids, matches, rewritten)
    return ids


def computable(column: pa.Array, rules: Rules) -> pa.Array:
    """The column in a type that Arrow's functions take. Bytes that are no text become hex."""
    if isinstance(column, pa.DictionaryArray):
        return computable(column.dictionary, rules).take(column.indices)
    if isinstance(column, pa.RunEndEncodedArray):
        column = pc.run_end_decode(column)
    if isinstance(column, pa.ExtensionArray):
        if rules.by_value and column.type.extension_name == "arrow.uuid":
            raw = column.storage.to_pylist()
            return pa.array([value and str(uuid.UUID(bytes=value)) for value in raw], pa.string())
        is_boolean = column.type.extension_name == "arrow.bool8"
        column = column.storage.cast(pa.bool_()) if is_boolean else column.storage
    column = column.cast(_WIDER.get(column.type, column.type))
    if pa.types.is_fixed_size_binary(column.type):
        if column.type.byte_width == _UUID_BYTES or not rules.by_value:
            return _hex(column)
        column = column.cast(pa.binary())
    if is_binary(column):
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:
            return pa.array(map(_text_or_hex, column.to_pylist()), pa.string())
    return column


def is_binary(column: pa.Array) -> bool:
    return column.type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _hex(column: pa.FixedSizeBinaryArray) -> pa.Array:
    width = column.type.byte_width
    start = column.offset * width
    raw = column.buffers()[1].to_pybytes()[start : start + len(column) * width]
    digits = np.frombuffer(raw.hex().encode(), f"S{2 * width}")
    return pa.array(digits, mask=np.asarray(column.is_null())).cast(pa.string())


def _text_or_hex(value: bytes | None) -> str | None:
    if value is None:
        return None
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()


def as_text(column: pa.Array) -> pa.Array:
    """The column as text without surrounding space, and empty where missing."""
    return pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(EMPTY))


def holds(texts: pa.Array, substring: bytes) -> bool:
    """Whether the array's text buffer holds `substring`. Far faster than searching each text."""
    return substring in bytes(texts.buffers()[2] or b"")
