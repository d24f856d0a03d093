"""How often a cache of the most recently used rows will hold the row that is asked for.

Ids are taken to follow Zipf's law, with the exponent that gives as many distinct rows as the sample
had. The hit rate is then Che's approximation (Che, Tung and Wang, 2002).
"""

import functools
from collections.abc import Callable

import numpy as np

from shardwright.planner.specs.job import Skew, TableSpec


class Popularity:
    """Rows in bands of nearly equal probability, the most popular first.

    `rows` [bands] counts each band's rows, and `chances` [bands] is the probability of one of them.
    """

    def __init__(self, rows: int, skew: Skew | None) -> None:
        edges = np.unique(np.geomspace(1, rows + 1, 400).round())
        self.rows = np.diff(edges)
        self._zipf_ranks = np.sqrt(edges[:-1] * edges[1:])
        self._set_exponent(0)
        if skew is not None:
            self._fit_exponent(skew)

    def _fit_exponent(self, skew: Skew) -> None:
        def skewed_enough(exponent: float) -> bool:
            self._set_exponent(exponent)
            return self._distinct(skew.ids) <= skew.rows

        self._set_exponent(_bisect(skewed_enough, 0, 4))

    def _set_exponent(self, exponent: float) -> None:
        weights = self._zipf_ranks**-exponent
        self.chances = weights / (weights @ self.rows)

    def _distinct(self, ids: float) -> float:
        return float(self.rows @ -np.expm1(-self.chances * ids))

    def hit_rate(self, cached: float) -> float:
        """The hit rate of a warm cache of `cached` rows."""
        ids = 2 ** _bisect(lambda log: self._distinct(2**log) >= cached, 0, 80)
        return float((self.rows * self.chances) @ -np.expm1(-self.chances * ids))

    def rows_above(self, chance: float) -> float:
        """How many rows are at least this likely."""
        # Between bands it is interpolated, and equally likely rows come in by degrees.
        tilted = np.log(self.chances) - 0.01 * np.log(self._zipf_ranks)
        return float(np.interp(-np.log(chance), -tilted, self.rows.cumsum(), left=0))


popularity = functools.lru_cache(maxsize=4096)(Popularity)


def hit_rate(table: TableSpec) -> float:
    if table.cache_rows is None:
        return 1.0
    return round(popularity(table.rows, table.skew).hit_rate(table.cache_rows), 4)


def _bisect(holds: Callable[[float], bool], low: float, high: float) -> float:
    """The least value in [low, high] from which `holds` is true."""
    for _ in range(30):
        middle = (low + high) / 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return high
