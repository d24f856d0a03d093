"""Reads data.time: numbers, ISO text, or Arrow's dates and timestamps."""

import contextlib
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.trainer.data.click.encode import values
from shardwright.trainer.data.click.encode.canonical import as_text
from shardwright.trainer.randomness import Integers

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NO_TIME = "neither a number nor a time such as 2024-02-29 or 2024-02-29T13:45:00+01:00"


def as_times(column: pa.Array, *, decimal_comma: bool) -> tuple[Integers, str]:
    """[rows] keys that sort as the times do, and whether those are "dates" or "numbers".

    Dates count to the microsecond, and are in UTC unless they have a zone.
    """
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        values.refuse(column.is_null(), _NO_TIME)
        return _microseconds(column), "dates"
    if is_text and pc.match_substring_regex(column, r"^\s*\d{4}[-/]\d").true_count:
        return _parse_dates(as_text(column)), "dates"
    try:
        numbers = values.as_numbers(column, decimal_comma=decimal_comma)
    except values.BadValueError as error:
        raise values.BadValueError(error.rows, _NO_TIME) from None
    values.refuse(np.isnan(numbers), _NO_TIME)
    return _ordered_bits(numbers), "numbers"


def _microseconds(times: pa.Array) -> Integers:
    zone = getattr(times.type, "tz", None)
    return np.asarray(times.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()))


def _parse_dates(texts: pa.Array) -> Integers:
    texts = pc.replace_substring(pc.replace_substring(texts, " UTC", "Z"), "/", "-")
    for zone in (None, "UTC"):  # Arrow is quick, but takes only times that all have a zone, or none
        with contextlib.suppress(pa.ArrowInvalid):
            return _microseconds(texts.cast(pa.timestamp("us", zone)))
    times = pa.array(map(_parse_date, texts.to_pylist()), pa.int64())
    values.refuse(times.is_null(), _NO_TIME)
    return np.asarray(times)


def _parse_date(text: str) -> int | None:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return None
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def _ordered_bits(numbers: NDArray[np.float64]) -> Integers:
    """A float's bits, read as a whole number, grow with its magnitude."""
    magnitudes = abs(numbers).view(np.int64)
    return np.where(numbers < 0, -magnitudes, magnitudes)
