"""How often a cache of the most recently used rows will hold the row that is asked for.

Ids are taken to follow Zipf's law, with the exponent that gives as many distinct rows as the sample
had. The hit rate is then Che's approximation (Che, Tung and Wang, 2002).
"""

import functools
from collections.abc import Callable

import numpy as np

from shardwright.planner.specs.job import Skew, TableSpec


class Popularity:
    """Rows in bands of nearly equal probability, the most popular first."""

    def __init__(self, rows: int, skew: Skew | None) -> None:
        edges = np.unique(np.geomspace(1, rows + 1, 400).round())
        self.rows, self._ranks = np.diff(edges), np.sqrt(edges[:-1] * edges[1:])
        self._use(0)
        if skew is not None:
            self._use(_least(lambda power: self._use(power)._distinct(skew.ids) <= skew.rows, 0, 4))

    def _use(self, power: float) -> "Popularity":
        weights = self._ranks**-power
        self.chances = weights / (weights @ self.rows)
        return self

    def _distinct(self, ids: float) -> float:
        return float(self.rows @ -np.expm1(-self.chances * ids))

    def hit_rate(self, cached: float) -> float:
        """Once the cache is warm."""
        ids = 2 ** _least(lambda log: self._distinct(2**log) >= cached, 0, 80)
        return float((self.rows * self.chances) @ -np.expm1(-self.chances * ids))

    def rows_above(self, chance: float) -> float:
        """How many rows are at least this likely."""
        # Between bands it is interpolated, and equally likely rows come in by degrees.
        tilted = np.log(self.chances) - 0.01 * np.log(self._ranks)
        return float(np.interp(-np.log(chance), -tilted, self.rows.cumsum(), left=0))


popularity = functools.lru_cache(maxsize=4096)(Popularity)


def hit_rate(table: TableSpec) -> float:
    if table.cache_rows is None:
        return 1.0
    return round(popularity(table.rows, table.skew).hit_rate(table.cache_rows), 4)


def _least(holds: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
