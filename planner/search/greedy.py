"""First solutions: choose an option for every item, then place the items greedily."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.planner.search.option_matrix import Menu
from shardwright.planner.search.packing import Packing
from shardwright.planner.search.problem import Choice, Problem

_ALTERNATIVES = 6  # options that an item tries when its own finds no room
_RETRIES = 4


class Recipe(NamedTuple):
    chosen: NDArray[np.intp]  # an option for each item
    estimate: float
    memory_weight: float  # how much even memory counts beside even time
    for_memory: bool = True
    cold_last: bool = False  # items that are large but cheap come last, cut to fill what is left


def recipes(problem: Problem, menu: Menu, most: int) -> Iterator[Recipe]:
    """Up to `most` for time alone, the most promising first, then those for short memory."""
    room = max(problem.room)
    pressure = menu.total_size.min(1).sum() / sum(problem.room)

    def promising(
        count: int, largest: float = np.inf, price: float = 0
    ) -> list[tuple[NDArray[np.intp], float]]:
        ceilings = menu.ceilings()[:: 1 if largest == np.inf else 4]
        picks = {c.tobytes(): c for c in (menu.choose(top, largest, price) for top in ceilings)}
        rated = sorted(((c, menu.estimate(c)) for c in picks.values()), key=lambda pair: pair[1])
        # A smaller largest piece packs better than its estimate says, so keep some of those too.
        finer = [menu.choose(rated[0][1] * share, largest, price) for share in (0.5, 0.25, 0.12)]
        return [rated[0], *((c, menu.estimate(c)) for c in finer), *rated[1:]][:count]

    for chosen, estimate in promising(most):
        yield Recipe(chosen, estimate, 0.02 if pressure < 0.5 else 1, for_memory=False)
    for share, weight in ((1 / 2, 1), (1 / 4, 4), (1 / 12, 4)):
        for chosen, estimate in promising(max(2, most // 4), room * share):
            yield Recipe(chosen, estimate, weight)
            yield Recipe(chosen, estimate, weight, cold_last=True)
    cheapest = np.nan_to_num(menu.total.min(1), posinf=0).sum() / sum(problem.room)
    for price in (cheapest, 30 * cheapest):
        for chosen, estimate in promising(2, room, price):
            yield Recipe(chosen, estimate, 1, cold_last=True)
    leanest = np.where(np.isfinite(menu.total), menu.total_size, np.inf).argmin(1)
    yield Recipe(leanest, 0, 100)
    yield Recipe(leanest, 0, 100, cold_last=True)


def construct(problem: Problem, menu: Menu, recipe: Recipe) -> Packing | None:
    """A later item may add bytes to all ranks, also full ones. Those are then set aside at once."""
    reserve = float(menu.common_size[np.arange(len(recipe.chosen)), recipe.chosen].sum())
    reserve = 0.0 if recipe.cold_last else reserve
    for _ in range(_RETRIES):
        packing = _place_all(problem, menu, recipe, reserve)
        if packing is None or packing.free.min() >= 0:
            return packing
        reserve = packing.common_size * 1.02
    return None


def _place_all(problem: Problem, menu: Menu, recipe: Recipe, reserve: float) -> Packing | None:
    packing, at = Packing(problem), (np.arange(len(recipe.chosen)), recipe.chosen)
    seconds, size = np.nan_to_num(menu.seconds[at], posinf=0), menu.size[at]
    total, total_size = np.nan_to_num(menu.total[at], posinf=0), menu.total_size[at]
    time_scale = max(total.sum() / packing.ranks, 1e-30)
    size_scale = np.maximum(packing.room * min(1, total_size.sum() / packing.room.sum()), 1)
    size_scale /= np.sqrt(recipe.memory_weight)
    bulk = np.maximum(seconds / time_scale, size / size_scale.mean())
    cold = np.zeros(len(bulk), dtype=bool)
    if recipe.cold_last:
        cold = total_size / total_size.sum() > total / max(total.sum(), 1e-300)
        cold &= [item.divisible is not None for item in problem.items]
        bulk = np.where(cold, total / np.maximum(total_size, 1), bulk)
    freedom = np.array([len(item.ranks or problem.room) for item in problem.items])
    for index in np.lexsort((-bulk, freedom, cold)).tolist():
        item, own = problem.items[index], int(recipe.chosen[index])
        free = packing.room - packing.used - max(reserve, packing.common_size)
        choice = None
        for option in _options_to_try(menu, index, own, float(free.max()), cold[index]):
            piece = item.options[option]
            # What the piece adds to the sums of squares of time and of memory.
            cost = packing.load * (piece.seconds / time_scale**2 + 1e-9)
            cost += (packing.used + piece.size / 2) * piece.size / size_scale**2
            if (ranks := packing.best_ranks(index, piece, cost, free)) is not None:
                choice = Choice(option, ranks)
                break
        if (choice := choice or packing.fill(index, free)) is None:
            return None
        packing.add(index, choice)
    return packing


def _options_to_try(menu: Menu, index: int, own: int, room: float, cold: bool) -> Iterator[int]:
    if np.isfinite(menu.total[index, own]):
        yield own
    if not cold:
        totals = np.where(menu.size[index] <= room, menu.total[index], np.inf)
        cheapest = totals.argsort(kind="stable")[:_ALTERNATIVES]
        yield from (int(o) for o in cheapest if o != own and np.isfinite(totals[o]))
