"""First solutions: choose an option for every item, then place the items greedily."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.planner.search.option_matrix import OptionMatrix
from shardwright.planner.search.packing import Packing
from shardwright.planner.search.problem import Choice, Problem

_ALTERNATIVES = 6  # options that an item tries when its chosen one finds no room
_RETRIES = 4
_FILLER_SHARE = 0.25  # of a rank's time, in a piece that is to fill gaps
_FILLER_COST = 0.05  # that cutting an item into such pieces may add to it


class GreedyStrategy(NamedTuple):
    chosen: NDArray[np.intp]  # an option for each item
    estimate: float  # seconds that no placement of these options beats
    memory_weight: float  # how much even memory counts beside even time
    for_memory: bool = True  # worth trying only when memory is short
    cold_last: bool = False  # items that are large but cheap come last, cut to fill what is left


def strategies(problem: Problem, matrix: OptionMatrix, most: int) -> Iterator[GreedyStrategy]:
    """Up to `most` for time alone, the most promising first, then those for short memory."""
    room = max(problem.room)
    pressure = matrix.total_size.min(1).sum() / sum(problem.room)

    def promising(
        count: int, largest: float = np.inf, price: float = 0
    ) -> list[tuple[NDArray[np.intp], float]]:
        """`count` choices of options, each with its estimate. See `OptionMatrix.choose`."""
        ceilings = matrix.ceilings()
        if largest != np.inf:
            ceilings = ceilings[::4]
        distinct = {}
        for ceiling in ceilings:
            chosen = matrix.choose(ceiling, largest, price)
            distinct[chosen.tobytes()] = chosen
        rated = [(chosen, matrix.estimate(chosen)) for chosen in distinct.values()]
        rated.sort(key=lambda pair: pair[1])
        # A smaller largest piece packs better than its estimate says, so keep some of those too.
        best, best_estimate = rated[0]
        finer = []
        if largest == np.inf and not price:
            # Items that split at almost no cost fill the gaps that the others' pieces leave.
            chosen = matrix.refine(best, best_estimate * _FILLER_SHARE, _FILLER_COST)
            finer.append((chosen, matrix.estimate(chosen)))
        for share in (0.5, 0.25, 0.12):
            chosen = matrix.choose(best_estimate * share, largest, price)
            finer.append((chosen, matrix.estimate(chosen)))
        return [rated[0], *finer, *rated[1:]][:count]

    for chosen, estimate in promising(most):
        yield GreedyStrategy(chosen, estimate, 0.02 if pressure < 0.5 else 1, for_memory=False)
    for share, weight in ((1 / 2, 1), (1 / 4, 4), (1 / 12, 4)):
        for chosen, estimate in promising(max(2, most // 4), room * share):
            yield GreedyStrategy(chosen, estimate, weight)
            yield GreedyStrategy(chosen, estimate, weight, cold_last=True)
    cheapest = np.nan_to_num(matrix.total.min(1), posinf=0).sum() / sum(problem.room)
    for price in (cheapest, 30 * cheapest):
        for chosen, estimate in promising(2, room, price):
            yield GreedyStrategy(chosen, estimate, memory_weight=1, cold_last=True)
    leanest = np.where(np.isfinite(matrix.total), matrix.total_size, np.inf).argmin(1)
    yield GreedyStrategy(leanest, estimate=0, memory_weight=100)
    yield GreedyStrategy(leanest, estimate=0, memory_weight=100, cold_last=True)


def construct(problem: Problem, matrix: OptionMatrix, strategy: GreedyStrategy) -> Packing | None:
    """Place all items by the strategy, or return None.

    A later item may add bytes to all ranks, also full ones. A retry reserves those from the start.
    """
    reserve = 0.0
    if not strategy.cold_last:
        reserve = float(matrix.common_size[np.arange(len(strategy.chosen)), strategy.chosen].sum())
    for _ in range(_RETRIES):
        packing = _place_all(problem, matrix, strategy, reserve)
        if packing is None or packing.free.min() >= 0:
            return packing
        reserve = packing.common_size * 1.02
    return None


def _place_all(
    problem: Problem, matrix: OptionMatrix, strategy: GreedyStrategy, reserve: float
) -> Packing | None:
    """One greedy pass, which keeps `reserve` bytes of every rank for the common sizes."""
    packing = Packing(problem)
    chosen = (np.arange(len(strategy.chosen)), strategy.chosen)
    # These four are [items].
    seconds = np.nan_to_num(matrix.seconds[chosen], posinf=0)
    size = matrix.size[chosen]
    total = np.nan_to_num(matrix.total[chosen], posinf=0)
    total_size = matrix.total_size[chosen]
    time_scale = max(total.sum() / packing.ranks, 1e-30)
    size_scale = np.maximum(packing.room * min(1, total_size.sum() / packing.room.sum()), 1)
    size_scale /= np.sqrt(strategy.memory_weight)
    bulk = np.maximum(seconds / time_scale, size / size_scale.mean())
    cold = np.zeros(len(bulk), dtype=bool)
    if strategy.cold_last:
        cold = total_size / total_size.sum() > total / max(total.sum(), 1e-300)
        cold &= [item.divisible is not None for item in problem.items]
        bulk = np.where(cold, total / np.maximum(total_size, 1), bulk)
    allowed_ranks = np.array([len(item.ranks or problem.room) for item in problem.items])
    # Cold items come last. Otherwise the most tightly pinned come first, and then the bulkiest.
    for index in np.lexsort((-bulk, allowed_ranks, cold)).tolist():
        item = problem.items[index]
        preferred = int(strategy.chosen[index])
        free = packing.room - packing.used - max(reserve, packing.common_size)
        choice = None
        for option in _options_to_try(matrix, index, preferred, float(free.max()), cold[index]):
            piece = item.options[option]
            # What the piece adds to the sums of squares of time and of memory.
            cost = packing.load * (piece.seconds / time_scale**2 + 1e-9)
            cost += (packing.used + piece.size / 2) * piece.size / size_scale**2
            ranks = packing.best_ranks(index, piece, cost, free)
            if ranks is not None:
                choice = Choice(option, ranks)
                break
        if choice is None:
            choice = packing.fill(index, free)
        if choice is None:
            return None
        packing.add(index, choice)
    return packing


def _options_to_try(
    matrix: OptionMatrix, index: int, preferred: int, room: float, cold: bool
) -> Iterator[int]:
    if np.isfinite(matrix.total[index, preferred]):
        yield preferred
    if not cold:
        totals = np.where(matrix.size[index] <= room, matrix.total[index], np.inf)
        cheapest = totals.argsort(kind="stable")[:_ALTERNATIVES]
        for option in cheapest:
            if option != preferred and np.isfinite(totals[option]):
                yield int(option)
