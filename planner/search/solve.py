"""The search: many greedy solutions, local search on the best, and an exact one where it is small.

Its effort is counted in moves and never in seconds, so every run gives the same answer.
"""

from typing import NamedTuple

import numpy as np

from shardwright.planner.search.exact import BranchAndBound
from shardwright.planner.search.greedy import construct, strategies
from shardwright.planner.search.idle_ranks import occupy_idle_ranks
from shardwright.planner.search.level_fill import level_fill
from shardwright.planner.search.local_search import relayout, swap_search
from shardwright.planner.search.option_matrix import OptionMatrix
from shardwright.planner.search.packing import Floats, Packing
from shardwright.planner.search.problem import Choice, Problem

_CLOSE_ENOUGH = 1.002  # to the lower bound of the step
_FEW_ITEMS = 200  # a problem with more gets fewer greedy solutions, and settles for less
_CLOSE_ENOUGH_FOR_MANY = 1.02  # in place of `_CLOSE_ENOUGH`, for those greedy solutions
_LEVEL_PLACEMENTS = 700  # items times levels, in one sweep of `level_fill`
_HURRIED_PLACEMENTS = 2500  # items times greedy solutions, in a search with a deadline
_CROWDED_SHARE = 0.1  # of a rank's room: with less free, the strategies for memory are tried too
# Branch and bound runs on problems of up to this size.
_SMALL_ITEMS = 12
_SMALL_RANKS = 8
_BRANCHES = 20_000  # to improve on a known solution
_BRANCHES_FOR_ANY_PLAN = 100_000


class Solution(NamedTuple):
    choices: list[Choice]
    seconds: float
    lower_bound: float
    used: Floats  # bytes of each rank's room


def solve(
    problem: Problem, *, any_will_do: bool = False, deadline: float | None = None
) -> Solution | None:
    """The best solution found, or None. `any_will_do` is quicker, and finds one just as often.

    With a `deadline` in seconds, any solution that meets it will do, and no other.
    """
    if min(problem.room) < 0:
        return None
    if not problem.items:
        return Solution([], problem.base_seconds, problem.base_seconds, np.zeros(len(problem.room)))
    matrix = OptionMatrix(problem)
    if _least_total_size(problem, matrix) > sum(problem.room):
        return None
    bound = 0.0 if any_will_do else matrix.lower_bound()
    base = problem.base_seconds
    goal = (base + bound) * _CLOSE_ENOUGH - base
    few_items = len(problem.items) <= _FEW_ITEMS
    good_enough = bound * (_CLOSE_ENOUGH if few_items else _CLOSE_ENOUGH_FOR_MANY)
    if deadline is not None:
        goal = good_enough = deadline - base
        if bound > goal:
            return None
    packings = _first_solutions(
        problem, matrix, np.inf if any_will_do else good_enough, hurried=deadline is not None
    )
    if packings and not any_will_do:
        levels = min(12, _LEVEL_PLACEMENTS // len(problem.items))
        if packings[0].seconds > goal and levels > 3:
            packings += level_fill(problem, matrix, packings[0].seconds, levels)
        for packing in packings:
            _polish(packing, goal)
    best = min(packings, key=lambda packing: packing.seconds, default=None)
    settled = best is not None and (any_will_do or best.seconds <= goal)
    if not settled and len(problem.items) <= _SMALL_ITEMS and len(problem.room) <= _SMALL_RANKS:
        best = _exact(problem, best)
    if best is None or (deadline is not None and best.seconds > goal):
        return None
    if not any_will_do:
        slack = 0 if deadline is None else goal - best.seconds
        swap_search(best, moves=2 * best.ranks, deadline=best.seconds + slack)
        occupy_idle_ranks(best)
    choices = [choice for choice in best.choices if choice is not None]
    return Solution(
        choices, base + best.seconds, base + min(bound, best.seconds), best.room - best.free
    )


def _least_total_size(problem: Problem, matrix: OptionMatrix) -> float:
    """Bytes over all ranks, if every item takes its smallest layout."""
    sizes = []
    for item, size in zip(problem.items, matrix.total_size.min(1), strict=True):
        if item.divisible:
            size = min(size, item.divisible.units * item.divisible.unit_size)
        sizes.append(size)
    return float(sum(sizes))


def _first_solutions(
    problem: Problem, matrix: OptionMatrix, good_enough: float, *, hurried: bool
) -> list[Packing]:
    """The few best of the greedy solutions. It stops at one that takes `good_enough` seconds.

    If `hurried`, it makes only a few, of those that could be good enough.
    """
    few_items = len(problem.items) <= _FEW_ITEMS
    keep = 3 if few_items else 1
    packings: list[Packing] = []
    tried: set[tuple[bytes, float, bool]] = set()
    crowded = False  # some strategy has run out of memory, or nearly
    for strategy in strategies(problem, matrix, most=13 if few_items else 5):
        best = packings[0].seconds if packings else None
        if best is not None and best <= good_enough:
            break
        key = (strategy.chosen.tobytes(), strategy.memory_weight, strategy.cold_last)
        needless = best is not None and (
            strategy.estimate >= best or (strategy.for_memory and not crowded)
        )
        if key in tried or needless or (hurried and strategy.estimate > good_enough):
            continue
        if hurried and len(tried) * len(problem.items) >= _HURRIED_PLACEMENTS:
            break
        tried.add(key)
        packing = construct(problem, matrix, strategy)
        if packing is None or (packing.free < _CROWDED_SHARE * packing.room).any():
            crowded = True
        if packing is not None:
            packings = sorted([*packings, packing], key=lambda packing: packing.seconds)[:keep]
    return packings


def _polish(packing: Packing, goal: float) -> None:
    for _ in range(4):
        swap_search(packing, moves=2 * packing.ranks + 8)
        if packing.seconds <= goal or not relayout(packing, trials=300):
            break


def _exact(problem: Problem, known: Packing | None) -> Packing | None:
    if known is None:
        search = BranchAndBound(problem, seconds=float("inf"), budget=_BRANCHES_FOR_ANY_PLAN)
    else:
        search = BranchAndBound(problem, seconds=known.seconds, budget=_BRANCHES)
    choices = search.solve()
    if choices is None:
        return known
    packing = Packing(problem)
    for index, choice in enumerate(choices):
        packing.add(index, choice)
    return packing
