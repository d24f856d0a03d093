"""What every reader offers, and how columns are found in a header."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol
from zipfile import BadZipFile

import pyarrow as pa

from shardwright.errors import ShardwrightError, suggest
from shardwright.trainer.data.formats.names import plain

MAX_COLUMNS = 10_000


class ColumnBatch(NamedTuple):
    columns: list[pa.Array]
    locate: Callable[[int], str]  # where a row is in its file, as "line 12"
    malformed: int = 0  # rows that could not be split into columns, and are not among these
    first_malformed: str = ""  # where the first of those is, and its fault
    decimal_comma: bool = False
    unlisted: tuple[str, ...] = ()  # columns that these rows have, and the header has not


class Block(NamedTuple):
    progress: float  # the fraction of the file that is read, up to the block's end
    parse: Callable[[], ColumnBatch]


class Source(Protocol):
    header: list[str]  # empty if the file is
    unusable: dict[str, str]  # why a column of the header can be no feature, by its title

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        """Blocks of the columns at these positions. Every reading cuts the same blocks."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what a library raises for a bad file into our error."""
    try:
        yield
    except ShardwrightError:
        raise
    except (OSError, ValueError, EOFError, pa.ArrowException, BadZipFile) as error:
        raise ShardwrightError(f"cannot read {path}: {str(error).splitlines()[0][:200]}") from None


def field_of(column: pa.Array, names: Sequence[str]) -> pa.Array:
    """What these names lead to inside a column of structs. It is null where a struct is."""
    for name in names:
        column = column.flatten()[column.type.get_field_index(name)]
    return column


def holds_objects(title: str, fields: Sequence[str]) -> str:
    """Why a column of objects with these fields is unusable."""
    advice = f": name a field, as in {title}.{fields[0]}" if fields else ""
    return f"of objects{advice}"


def find_columns(path: Path, source: Source, columns: Mapping[str, str]) -> list[int]:
    """Where each column stands, given its name and the config key that asked for it.

    Case and spaces count only between columns that they tell apart.
    """
    header = source.header
    by_title: dict[str, list[int]] = {}
    for position, title in enumerate(header):
        by_title.setdefault(plain(title), []).append(position)
    positions: list[int] = []
    for name, key in columns.items():
        alike = by_title.get(plain(name), [])
        matches = [position for position in alike if header[position] == name] or alike
        if not matches:
            advice = suggest(name, (title[:60] for title in header))
            if any(re.fullmatch(r"[\d.-]+", title.strip()) for title in header):
                advice += " If it has no header, name its columns: data.columns=[a,b,c]."
            raise ShardwrightError(f"{key}: {path} has no column '{name}'. {advice}")
        if len(matches) > 1:
            raise ShardwrightError(f"{key}: {path} has {len(matches)} columns named '{name}'")
        if matches[0] in positions:
            raise ShardwrightError(f"{key}: column '{name}' is named twice in the data keys")
        reason = source.unusable.get(header[matches[0]])
        if reason and key != "data.ignore":
            raise ShardwrightError(f"{key}: in {path}, '{name}' is a column {reason}")
        positions += matches
    return positions
