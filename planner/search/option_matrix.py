"""All items' options as arrays: to choose one for every item at once, and to bound the optimum."""

import numpy as np
from numpy.typing import NDArray

from shardwright.planner.search.packing import Floats
from shardwright.planner.search.problem import Option, Problem

_CEILINGS = 96


class OptionMatrix:
    """Arrays are [items, options]. An option that is absent or can never fit costs infinity.

    `seconds` and `size` are those of one piece, `common` (seconds) and `common_size` fall on every
    rank, and `total` (seconds) and `total_size` are sums over all ranks.
    """

    def __init__(self, problem: Problem) -> None:
        self.ranks = len(problem.room)
        longest = max(1, *(len(item.options) for item in problem.items))
        absent = Option(count=1, seconds=np.inf, size=np.inf)
        distinct: dict[int, Floats] = {}
        for item in problem.items:
            if id(item.options) not in distinct:
                padding = (absent,) * (longest - len(item.options))
                distinct[id(item.options)] = np.array(item.options + padding, float)
        # [items, options, fields of Option]
        table = np.stack([distinct[id(item.options)] for item in problem.items])
        count, seconds, self.size, self.common, self.common_size, _ = np.moveaxis(table, 2, 0)
        self.total_size = count * self.size + self.ranks * self.common_size
        # The room of the tightest rank that an option needs, if it gets the roomiest ones.
        roomiest = np.sort(problem.room)[::-1][(count.astype(int) - 1).clip(0, self.ranks - 1)]
        possible = self.size + self.common_size <= roomiest
        self.seconds = np.where(possible, seconds, np.inf)
        self.total = np.where(possible, count * seconds + self.ranks * self.common, np.inf)

    def ceilings(self) -> Floats:
        """Rising limits on a piece's seconds, each of which leaves every item some option."""
        values = np.unique(self.seconds[np.isfinite(self.seconds)])
        least = self.seconds.min(1)
        values = values[values >= least[np.isfinite(least)].max(initial=0)]
        if len(values) > _CEILINGS:
            grid = np.geomspace(max(values[0], values[-1] * 1e-6), values[-1], _CEILINGS)
            positions = values.searchsorted(grid).clip(0, len(values) - 1)
            values = values[np.unique([0, *positions, len(values) - 1])]
        return values if len(values) else np.zeros(1)

    def choose(self, ceiling: float, largest: float = np.inf, price: float = 0) -> NDArray[np.intp]:
        """For each item, the option of least total cost with pieces inside both limits.

        The limits are `ceiling` seconds and `largest` bytes. Where no option is inside, the one
        that exceeds them least. A byte costs `price` seconds. Returns option numbers, [items].
        """
        excess = np.maximum(self.seconds / max(ceiling, 1e-300), 1)
        if largest < np.inf:
            excess = np.maximum(excess, self.size / largest)
        cost = self.total + price * self.total_size if price else self.total
        inside = excess <= excess.min(1, keepdims=True)
        chosen: NDArray[np.intp] = np.where(inside, cost, np.inf).argmin(1)
        return chosen

    def refine(self, chosen: NDArray[np.intp], ceiling: float, extra: float) -> NDArray[np.intp]:
        """`chosen`, but with pieces under `ceiling` where they add at most `extra` of the cost."""
        finer = self.choose(ceiling)
        items = np.arange(len(chosen))
        cheap = self.total[items, finer] <= self.total[items, chosen] * (1 + extra)
        return np.where(cheap, finer, chosen)

    def estimate(self, chosen: NDArray[np.intp]) -> float:
        """No placement of the options `chosen` [items] is faster than this."""
        seconds, common, total = (
            np.nan_to_num(values[np.arange(len(chosen)), chosen], posinf=0)
            for values in (self.seconds, self.common, self.total)
        )
        return float(max(seconds.max() + common.sum(), total.sum() / self.ranks))

    def lower_bound(self) -> float:
        """No solution made of options is faster than this.

        A solution's largest piece lies between two ceilings. It then takes at least the lower one
        plus the least common time under the upper, and at least the mean of the least total.
        """
        ceilings = self.ceilings()
        bounds = []
        values = np.unique(self.seconds)
        floors = [ceilings[0], *values[values.searchsorted(ceilings[:-1], "right")]]
        for floor, ceiling in zip(floors, ceilings, strict=True):
            common, total = (
                np.nan_to_num(
                    np.where(self.seconds <= ceiling, costs, np.inf).min(1), posinf=0
                ).sum()
                for costs in (self.common, self.total)
            )
            bounds.append(max(floor + common, total / self.ranks))
        return float(min(bounds))
