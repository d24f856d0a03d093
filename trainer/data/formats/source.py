"""What every reader offers, and how columns are found in a header."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol
from zipfile import BadZipFile

import pyarrow as pa

from shardwright.errors import ShardwrightError, suggest

MAX_COLUMNS = 10_000


class ColumnBatch(NamedTuple):
    columns: list[pa.Array]
    locate: Callable[[int], str]  # where a row is in its file, as "line 12"
    malformed: int = 0  # rows that could not be split into columns, and are not among these
    first_malformed: str = ""  # where the first of those is, and its fault
    decimal_comma: bool = False


class Block(NamedTuple):
    progress: float  # the fraction of the file that is read, up to the block's end
    parse: Callable[[], ColumnBatch]


class Source(Protocol):
    header: list[str]  # empty if the file is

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


def plain(name: str) -> str:
    """A column's name without differences of case, or between spaces and underscores."""
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()


def find_columns(path: Path, header: Sequence[str], columns: Mapping[str, str]) -> list[int]:
    """Where each column stands, given its name and the config key that asked for it.

    Case and spaces count only between columns that they tell apart.
    """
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
        positions += matches
    return positions
