"""Solutions that fill ranks to a level, each item taking the cheapest option that stays under it.

Unlike the greedy search, it gives equal items different options if they do not divide among ranks.
"""

from itertools import product

import numpy as np

from shardwright.planner.search.option_matrix import OptionMatrix
from shardwright.planner.search.packing import Packing
from shardwright.planner.search.problem import Choice, Problem

# What a second of a piece counts beside a second on all ranks. Where ranks lie idle, it is free.
_PIECE_WEIGHTS = (1.0, 0.3, 0.01)


def level_fill(
    problem: Problem, matrix: OptionMatrix, seconds: float, levels: int
) -> list[Packing]:
    """Tries `levels` levels below `seconds` for each weight, then as many around the best."""
    packings = []
    # What finds no room is borne by all ranks, so the items for which that is cheap come last.
    least = matrix.total.min(1)
    spread = np.where(matrix.seconds == 0, matrix.total, np.inf).min(1)
    cheap = spread < np.sort(spread)[len(spread) // 2] / 2
    orders = (
        np.lexsort((-spread, -np.log(least + 1e-300).round(2))),
        np.lexsort((-np.where(cheap, spread, least), cheap)),
    )
    distinct_orders = dict.fromkeys(tuple(order.tolist()) for order in orders)
    for weight, order in product(_PIECE_WEIGHTS, distinct_orders):
        shared = matrix.ranks * matrix.common
        cost = np.where(
            np.isfinite(matrix.total), shared + weight * (matrix.total - shared), np.inf
        )
        preferences = [
            row.argsort(kind="stable")[: np.isfinite(row).sum()].tolist() for row in cost
        ]
        best: Packing | None = None
        centre = seconds * 0.55
        reach = seconds * 0.45
        for _ in range(2):
            for level in np.linspace(centre - reach, centre + reach, levels):
                to_beat = np.inf if best is None else best.seconds
                best = _fill_to(problem, order, preferences, level, to_beat) or best
            if best is not None:
                centre = float(best.load.max())
            reach = 2 * reach / levels
        if best is not None:
            packings.append(best)
    return sorted(packings, key=lambda packing: packing.seconds)[:3]


def _fill_to(
    problem: Problem,
    order: tuple[int, ...],
    preferences: list[list[int]],
    level: float,
    to_beat: float,
) -> Packing | None:
    """Give each item, in `order`, the first of its `preferences` that stays under `level`.

    It gives up once the packing takes `to_beat` seconds.
    """
    packing = Packing(problem)
    for index in order:
        free = packing.free
        loads = np.sort(packing.load)
        for number in preferences[index]:
            option = problem.items[index].options[number]
            if option.count and loads[option.count - 1] + option.seconds > level:
                continue
            # Best fit: the fullest ranks that stay under the level.
            cost = np.where(packing.load + option.seconds <= level, -packing.load, np.inf)
            ranks = packing.best_ranks(index, option, cost, free - option.common_size)
            if ranks is not None and option.common_size <= free.min():
                packing.add(index, Choice(number, ranks))
                break
        else:
            return None
        if packing.seconds >= to_beat:
            return None
    return packing
