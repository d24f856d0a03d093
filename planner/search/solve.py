"""The search: many greedy solutions, local search on the best, and an exact one where it is small.

Its effort is counted in moves and never in seconds, so every run gives the same answer.
"""

from typing import NamedTuple

from shardwright.planner.search.exact import BranchAndBound
from shardwright.planner.search.greedy import construct, strategies
from shardwright.planner.search.idle_ranks import occupy_idle_ranks
from shardwright.planner.search.level_fill import level_fill
from shardwright.planner.search.local_search import relayout, swap_search
from shardwright.planner.search.option_matrix import OptionMatrix
from shardwright.planner.search.packing import Packing
from shardwright.planner.search.problem import Choice, Problem

_CLOSE_ENOUGH = 1.002  # to the lower bound of the step
_SLACK_FOR_MEMORY = 0.003  # of the step: the time that evener memory may cost
_LEVEL_PLACEMENTS = 700
_SMALL_ITEMS, _SMALL_RANKS = 12, 8
_BRANCHES, _BRANCHES_FOR_ANY_PLAN = 20_000, 100_000


class Solution(NamedTuple):
    choices: list[Choice]
    seconds: float
    lower_bound: float


def solve(problem: Problem, *, any_will_do: bool = False) -> Solution | None:
    """The best solution found, or None. `any_will_do` is quicker, and finds one just as often."""
    if min(problem.room) < 0:
        return None
    if not problem.items:
        return Solution([], problem.base_seconds, problem.base_seconds)
    matrix = OptionMatrix(problem)
    if _least_total_size(problem, matrix) > sum(problem.room):
        return None
    bound = 0.0 if any_will_do else matrix.lower_bound()
    base = problem.base_seconds
    goal = (base + bound) * _CLOSE_ENOUGH - base
    packings = _first_solutions(problem, matrix, bound, any_will_do)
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
    if best is None:
        return None
    if not any_will_do:
        slack = _SLACK_FOR_MEMORY * (best.seconds + base)
        swap_search(best, 2 * best.ranks, deadline=best.seconds + slack)
        occupy_idle_ranks(best)
    choices = [choice for choice in best.choices if choice is not None]
    return Solution(choices, base + best.seconds, base + min(bound, best.seconds))


def _least_total_size(problem: Problem, matrix: OptionMatrix) -> float:
    """Bytes over all ranks, if every item takes its smallest layout."""
    sizes = []
    for item, size in zip(problem.items, matrix.total_size.min(1), strict=True):
        if item.divisible:
            size = min(size, item.divisible.units * item.divisible.unit_size)
        sizes.append(size)
    return float(sum(sizes))


def _first_solutions(
    problem: Problem, matrix: OptionMatrix, bound: float, any_will_do: bool
) -> list[Packing]:
    """The few best of the greedy solutions."""
    few_items = len(problem.items) <= 200
    keep = 3 if few_items else 1
    good_enough = bound * (_CLOSE_ENOUGH if few_items else 1.02)
    packings: list[Packing] = []
    tried = set()
    crowded = False  # some strategy has run out of memory, or nearly
    for strategy in strategies(problem, matrix, 13 if few_items else 5):
        best = packings[0].seconds if packings else None
        if best is not None and (any_will_do or best <= good_enough):
            break
        key = (strategy.chosen.tobytes(), strategy.memory_weight, strategy.cold_last)
        needless = best is not None and (
            strategy.estimate >= best or (strategy.for_memory and not crowded)
        )
        if key in tried or needless:
            continue
        tried.add(key)
        packing = construct(problem, matrix, strategy)
        if packing is None or (packing.free < 0.1 * packing.room).any():
            crowded = True
        if packing is not None:
            packings = sorted([*packings, packing], key=lambda packing: packing.seconds)[:keep]
    return packings


def _polish(packing: Packing, goal: float) -> None:
    for _ in range(4):
        swap_search(packing, 2 * packing.ranks + 8)
        if packing.seconds <= goal or not relayout(packing, 300):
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
