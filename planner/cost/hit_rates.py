"""How often a cache of the most recently used rows will hold the row that is asked for.

Ids are taken to follow Zipf's law, with the exponent that gives as many distinct rows as the sample
had. The hit rate is then Che's approximation (Che, Tung and Wang, 2002).
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shardwright.planner.specs.job import Skew, TableSpec

MAX_EXPONENT = 4
_STATED_LEVELS = 32  # a stated skew is worked out for up to 2^32 ids


class Popularity:
    """Rows in bands of nearly equal probability, the most popular first.

    `rows` [bands] counts each band's rows, and `chances` [bands] is the probability of one of them.
    """

    def __init__(self, rows: int, skew: Skew | None) -> None:
        edges = np.unique(np.geomspace(1, rows + 1, 400).round())
        self.rows = np.diff(edges)
        self._zipf_ranks = np.sqrt(edges[:-1] * edges[1:])
        self._set_exponent(0)
        if skew is not None and skew.exponent is not None:
            self._zipf_ranks = np.sqrt(edges[:-1] * (edges[1:] - 1))  # exact for the first rows
            self._set_exponent(skew.exponent)
        elif skew is not None:
            self._fit_exponent(skew)

    def _fit_exponent(self, skew: Skew) -> None:
        def skewed_enough(exponent: float) -> bool:
            self._set_exponent(exponent)
            return self.distinct(skew.ids) <= skew.rows

        self._set_exponent(_bisect(skewed_enough, 0, MAX_EXPONENT))

    def _set_exponent(self, exponent: float) -> None:
        weights = self._zipf_ranks**-exponent
        self.chances = weights / (weights @ self.rows)

    def distinct(self, ids: float) -> float:
        return float(self.rows @ -np.expm1(-self.chances * ids))

    def hit_rate(self, cached: float) -> float:
        """The hit rate of a warm cache of `cached` rows."""
        ids = 2 ** _bisect(lambda log: self.distinct(2**log) >= cached, 0, 80)
        return float((self.rows * self.chances) @ -np.expm1(-self.chances * ids))

    def rows_above(self, chance: float) -> float:
        """How many rows are at least this likely."""
        # Between bands it is interpolated, and equally likely rows come in by degrees.
        tilted = np.log(self.chances) - 0.01 * np.log(self._zipf_ranks)
        return float(np.interp(-np.log(chance), -tilted, self.rows.cumsum(), left=0))


popularity = functools.lru_cache(maxsize=4096)(Popularity)


@functools.lru_cache(maxsize=4096)
def zipf_skew(rows: int, exponent: float) -> Skew:
    """The skew of a table whose k-th most popular row has a chance in proportion to k^-exponent."""
    stated = Skew(ids=2**_STATED_LEVELS, rows=rows, growth=1, hottest=1, exponent=exponent)
    law = Popularity(rows, stated)
    *thinned, distinct = (law.distinct(2.0**level) for level in range(_STATED_LEVELS + 1))
    thinned[0] = 1
    return replace(
        stated,
        rows=round(distinct),
        growth=math.log2(distinct / thinned[-1]),
        hottest=float(law.chances[0]),
        thinned=tuple(thinned),
    )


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
