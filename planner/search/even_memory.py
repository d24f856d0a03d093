"""Trades a little of the step for memory that is even over the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from shardwright.planner.search.problem import Problem
from shardwright.planner.search.solve import Solution, solve

_EVEN_ENOUGH = 0.02  # of the fullest rank's memory: a search for less gain is not made
_MOST_PLACEMENTS = 1500  # items and ranks, times searches
_FEWEST_SEARCHES, _MOST_SEARCHES = 3, 6


def evener_solutions(
    problem: Problem, memory: Sequence[int], fastest: Solution, slack: float
) -> Iterator[Solution]:
    """Solutions up to `slack` seconds slower, each with its fullest rank emptier than the last.

    It bisects the share of `memory` [ranks] that a rank may fill. What `problem.room` lacks of that
    memory counts as filled.
    """
    sizes = np.array(memory, float)
    room = np.array(problem.room, float)
    taken = sizes - room

    def fullest(solution: Solution) -> float:
        return float(((taken + solution.used) / sizes).max())

    high = fullest(fastest)
    low = max((taken + fastest.used).sum() / sizes.sum(), (taken / sizes).max())
    searches = _MOST_PLACEMENTS // (len(problem.items) + len(room))
    step = 0.1  # most jobs can be all but level, so that is tried first
    for _ in range(min(max(searches, _FEWEST_SEARCHES), _MOST_SEARCHES)):
        if high - low < _EVEN_ENOUGH * high:
            return
        share = low + step * (high - low)
        step = 0.5
        tighter = replace(problem, room=tuple(share * sizes - taken))
        solution = solve(tighter, deadline=fastest.seconds + slack)
        if solution is None:
            low = share
        else:
            high = fullest(solution)
            yield solution
