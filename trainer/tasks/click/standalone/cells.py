"""A row's values, as numbers, ids and lists of them."""

import ast
import datetime
import functools
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"}
NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?"
PRINTED_LIST = r"""(?s)\[.*\]|\{.*\}|\(['"0-9-].*,.*\)|\(\)"""
ITEM = r"""(?s)"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,\s][^,]*"""

Row = Mapping[str, Any]


class BadRowError(ValueError):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"row {index + 1}: {problem}")
        self.index = index
        self.problem = problem


def scramble(bits: int) -> int:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits % 2**64 ^ bits % 2**64 >> shift) * factor % 2**64
    return bits ^ bits >> 31


def key_of(word: str) -> int:
    """A whole number of 64 bits is its own key, and other text is hashed."""
    if re.fullmatch(r"0|-?[1-9][0-9]{0,19}", word) and -(2**63) <= int(word) < 2**64:
        return int(word) % 2**64
    text = word.encode()
    groups = (int.from_bytes(text[at : at + 8], "little") for at in range(0, len(text) or 1, 8))
    parts = (scramble(group + place * 0x9E3779B97F4A7C15) for place, group in enumerate(groups, 1))
    return scramble(sum(parts) + len(text))


@functools.cache
def plain(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()


def cell_of(row: Row, column: str) -> Any:
    """Case and spaces count only between columns that they tell apart. `a.b` may be a field."""
    if column in row:
        return row[column]
    for name, cell in row.items():
        if plain(str(name)) == plain(column):
            return cell
    for name, cell in row.items():
        if plain(column).startswith(f"{plain(str(name))}."):
            inner = column.split(".", name.count(".") + 1)[-1]
            return cell_of(cell, inner) if isinstance(cell, Mapping) and cell else None
    raise ValueError(f"there is no column '{column}'")


def builtin(value: Any) -> Any:
    """A value of NumPy, torch or pandas as Python's own."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.tolist() if hasattr(value, "tolist") else value


def text_of(value: Any) -> str:
    """As training reads one value of a typed column. A missing one is the empty text."""
    if isinstance(value, str):
        return value
    match value := builtin(value):
        case None:
            return ""
        case bool():
            return str(value).lower()
        case float() if math.isnan(value):
            return ""
        case float() if value.is_integer() and abs(value) < 2**53:
            return str(int(value))
        case float() if value.is_integer():
            raise ValueError("a float that has lost digits")
        case datetime.date() | datetime.time():
            return value.isoformat()
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return value.hex()
        case Iterable() if not isinstance(value, str):
            raise ValueError("several values where one is expected")
        case _ if type(value).__repr__ is object.__repr__ and type(value).__str__ is object.__str__:
            raise ValueError("an object that has no text")
    return str(value)


def several(value: Any) -> list[Any] | None:
    """The items of a list or an array, or the pairs of a mapping. None for any other value."""
    value = value if isinstance(value, str) else builtin(value)
    if isinstance(value, Mapping):
        return list(value.items())
    is_one = isinstance(value, str | bytes) or not isinstance(value, Iterable)
    return None if is_one else list(value)


def number(cell: Any) -> float:
    value = cell if isinstance(cell, str) else builtin(cell)
    if not isinstance(value, int | float):
        value = parse_number(text_of(value))
    if abs(value) > sys.float_info.max:
        raise ValueError("too large")
    return float(value)


def parse_number(cell: str) -> float:
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in MISSING:
        return math.nan
    if text in ("true", "false"):
        return float(text == "true")
    if not re.fullmatch(NUMBER, text):
        raise ValueError("not a number (write it without units or thousands separators)")
    return float(text)


def split(cell: str, separator: str, printed_lists: bool) -> list[str]:
    """The items of a|b, or of a list as JSON, Python, NumPy or a database prints it."""
    cell = cell.strip()
    is_printed = printed_lists and re.fullmatch(PRINTED_LIST, cell)
    if not is_printed or re.search(rf"[\]}})]{re.escape(separator)}[\[{{(]", cell):
        return cell.split(separator)
    inside = cell[1:-1]
    if re.fullmatch(r"[-0-9.\s]*", inside):
        return inside.split()
    items = []
    for item in re.findall(ITEM, inside):
        if len(item) > 1 and item[0] == item[-1] and item[0] in "'\"":
            items.append(unquoted(item))
        elif item.strip() not in ("null", "NULL", "None"):
            items += item.split(separator)
    return items


def numbers(value: Any, separator: str) -> list[float]:
    """The numbers of a list, of 1|2, or of a printed list. A cell that is missing has none."""
    if (items := several(value)) is not None:
        return list(map(number, items))
    cell = text_of(value).strip()
    if cell.startswith(("[", "{", "(")):
        return list(map(number, cell.strip("[]{}()").replace(",", " ").split()))
    return [] if cell.lower() in MISSING else list(map(number, cell.split(separator)))


def vector(cell: Any, width: int, separator: str) -> list[float]:
    values = numbers(cell, separator) or [math.nan] * width
    if len(values) != width:
        raise ValueError(f"not a vector of {width:,} numbers")
    return values


def pair(item: Any) -> tuple[Any, float]:
    """An id and its weight: as two values, or around the last colon. The default weight is 1."""
    if (both := several(item)) and len(both) == 2:
        return both[0], number(both[1])
    word, colon, weight = text_of(item).strip().rpartition(":")
    if colon and not word:
        raise ValueError("not id:weight pairs")
    return (word, number(weight)) if colon else (item, 1.0)


def unquoted(item: str) -> str:
    if "\\" in item:
        for parse in (json.loads, ast.literal_eval):
            try:
                return str(parse(item))
            except (ValueError, SyntaxError):
                continue
    return item[1:-1]


def converted(rows: Sequence[Row], column: str, convert: Callable[[Any], Any]) -> list[Any]:
    values = []
    for index, row in enumerate(rows):
        try:
            cell = cell_of(row, column)
        except ValueError as error:
            if not index:  # as a rule all rows lack it
                raise
            raise BadRowError(index, str(error)) from None
        try:
            values.append(convert(cell))
        except ValueError as error:
            shown = repr(cell[:60]) if isinstance(cell, str) else repr(cell)[:60]
            raise BadRowError(index, f"'{column}' is {shown}, {error}") from None
    return values
