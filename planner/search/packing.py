"""A partial solution, and the moves that place or remove one item."""

import numpy as np
from numpy.typing import NDArray

from shardwright.planner.search.problem import Choice, Option, Problem

Floats = NDArray[np.float64]


class Packing:
    """A solution under construction. An item's entry in `choices` is None until it is placed.

    `room` (bytes), `load` (seconds) and `used` (bytes) are [ranks]. What all ranks bear alike is
    kept apart from them, in `common_seconds` and `common_size`.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.ranks = len(problem.room)
        self.room = np.array(problem.room, dtype=np.float64)
        self.load = np.zeros(self.ranks)
        self.used = np.zeros(self.ranks)
        self.common_seconds = self.common_size = 0.0
        self.choices: list[Choice | None] = [None] * len(problem.items)

    @property
    def seconds(self) -> float:
        """The slowest rank's time, without the problem's base."""
        return float(self.load.max()) + self.common_seconds

    @property
    def free(self) -> Floats:
        return self.room - self.used - self.common_size

    def allowed(self, index: int) -> NDArray[np.bool_]:
        """A mask [ranks] of those that may hold the item's pieces."""
        ranks = self.problem.items[index].ranks
        mask = np.full(self.ranks, ranks is None)
        mask[list(ranks or ())] = True
        return mask

    def add(self, index: int, choice: Choice) -> None:
        self.choices[index] = choice
        self._update_totals(index, choice, 1)

    def remove(self, index: int) -> Choice:
        choice = self.choices[index]
        self.choices[index] = None
        assert choice is not None
        self._update_totals(index, choice, -1)
        return choice

    def move(self, index: int, old: int, new: int, seconds: float, size: float) -> None:
        """Move the item's piece, of these `seconds` and `size`, from rank `old` to rank `new`."""
        choice = self.choices[index]
        assert choice is not None
        ranks = list(choice.ranks)
        ranks[ranks.index(old)] = new
        self.choices[index] = choice._replace(ranks=tuple(ranks))
        self.load[old] -= seconds
        self.load[new] += seconds
        self.used[old] -= size
        self.used[new] += size

    def pieces(self, index: int, choice: Choice) -> tuple[Option, Floats | float, Floats | float]:
        """The choice's option, and the seconds and size of each piece."""
        item = self.problem.items[index]
        if choice.option is not None:
            option = item.options[choice.option]
            return option, option.seconds, option.size
        divisible = item.divisible
        assert divisible is not None
        piece = divisible.piece
        count = len(choice.ranks)
        units = np.array(choice.units, dtype=np.float64)
        option = Option(
            count,
            seconds=0,
            size=0,
            common_seconds=divisible.common_seconds + count * piece.common_seconds,
            common_size=divisible.common_size + count * piece.common_size,
        )
        seconds = piece.seconds + units * divisible.unit_seconds
        sizes = piece.size + units * divisible.unit_size
        return option, seconds, sizes

    def _update_totals(self, index: int, choice: Choice, sign: int) -> None:
        option, seconds, size = self.pieces(index, choice)
        ranks = choice.ranks[0] if option.count == 1 and not choice.units else list(choice.ranks)
        self.load[ranks] += sign * seconds
        self.used[ranks] += sign * size
        self.common_seconds += sign * option.common_seconds
        self.common_size += sign * option.common_size

    def best_ranks(
        self, index: int, option: Option, cost: Floats, free: Floats
    ) -> tuple[int, ...] | None:
        """The ranks of least `cost` among those that have room for a piece, if there are enough.

        `cost` and `free` (bytes) are [ranks].
        """
        if not option.count:
            return ()
        cost = np.where(free >= option.size, cost, np.inf)
        if self.problem.items[index].ranks is not None:
            cost[~self.allowed(index)] = np.inf
        if option.one_host:
            per_host = self.problem.ranks_per_host
            padding = [np.inf] * (-self.ranks % per_host)
            hosts = np.append(cost, padding).reshape(-1, per_host)  # [hosts, ranks_per_host]
            host = np.sort(hosts, axis=1)[:, option.count - 1].argmin()
            ranks = host * per_host + hosts[host].argsort(kind="stable")[: option.count]
            cost = hosts.ravel()
        elif option.count == 1:
            ranks = np.array([cost.argmin()])
        else:
            ranks = cost.argsort(kind="stable")[: option.count]
        fits = len(ranks) == option.count and cost[ranks[-1]] < np.inf
        return tuple(ranks.tolist()) if fits else None

    def fill(self, index: int, free: Floats) -> Choice | None:
        """Cut the item to fit: as few pieces as will do, on the ranks with the most room."""
        divisible = self.problem.items[index].divisible
        if divisible is None:
            return None
        capacity = np.floor((free - divisible.piece.size) / divisible.unit_size).clip(0)
        capacity[~self.allowed(index)] = 0
        order = (-capacity).argsort(kind="stable")
        count = int(capacity[order].cumsum().searchsorted(divisible.units)) + 1
        if count > self.ranks:
            return None
        ranks = order[:count]
        units = capacity[ranks].astype(np.int64)
        units[-1] = divisible.units - units[:-1].sum()
        return Choice(None, tuple(ranks.tolist()), tuple(units.tolist()))
