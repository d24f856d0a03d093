"""What a cost model gives the search, and what it gets back."""

from dataclasses import dataclass
from typing import NamedTuple


class Option(NamedTuple):
    """One way to lay out an item: `count` equal pieces on distinct ranks."""

    count: int  # type: ignore[assignment]
    seconds: float  # a piece
    size: float  # bytes a piece
    common_seconds: float = 0  # on every rank, wherever the pieces go
    common_size: float = 0
    one_host: bool = False  # the pieces must share a host

    def total_seconds(self, ranks: int) -> float:
        return self.count * self.seconds + ranks * self.common_seconds

    def total_size(self, ranks: int) -> float:
        return self.count * self.size + ranks * self.common_size


class Divisible(NamedTuple):
    """An item can also be cut into pieces of any number of units, to fill what room is left."""

    units: int
    piece: Option  # what a piece costs however small it is
    unit_seconds: float
    unit_size: float
    common_seconds: float  # on every rank, however it is cut
    common_size: float


@dataclass(frozen=True)
class Item:
    """What the search places as one: a table, or a group of tables."""

    options: tuple[Option, ...]
    divisible: Divisible | None = None
    ranks: tuple[int, ...] | None = None  # those that may hold its pieces; None for all


@dataclass(frozen=True)
class Problem:
    """Place every item within the ranks' room, so that the slowest rank is as fast as can be."""

    items: tuple[Item, ...]
    room: tuple[float, ...]  # bytes, by rank
    ranks_per_host: int
    base_seconds: float = 0  # what every rank spends anyway


class Choice(NamedTuple):
    """An option and its ranks; or no option, and the units that each of the ranks takes."""

    option: int | None
    ranks: tuple[int, ...]
    units: tuple[int, ...] = ()
