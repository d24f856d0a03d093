"""Puts to work the ranks that a solution leaves without a piece.

The slowest rank may gain nothing by it, but the others get slack for where the estimates are off.
"""

import numpy as np

from shardwright.planner.search.packing import Packing
from shardwright.planner.search.problem import Choice


def occupy_idle_ranks(packing: Packing) -> None:
    """Move pieces there from ranks that have several. No rank gets slower than the slowest."""
    held: list[set[int]] = [set() for _ in range(packing.ranks)]  # each rank's items
    for index, choice in enumerate(packing.choices):
        assert choice is not None
        for rank in choice.ranks:
            held[rank].add(index)
    for idle in range(packing.ranks):
        if not held[idle]:
            _occupy(packing, held, idle)


def _occupy(packing: Packing, held: list[set[int]], idle: int) -> None:
    for rank in (-packing.load).argsort(kind="stable").tolist():
        if len(held[rank]) < 2:
            continue
        for index in sorted(held[rank]):
            before = packing.choices[index]
            assert before is not None
            after = _moved(packing, held, index, before, rank, idle)
            if after is not None and _try(packing, index, after):
                for old in before.ranks:
                    held[old].remove(index)
                for new in after.ranks:
                    held[new].add(index)
                return


def _moved(
    packing: Packing, held: list[set[int]], index: int, choice: Choice, old: int, new: int
) -> Choice | None:
    """The choice with rank `new` for `old`, or None if that would leave another rank idle."""
    per_host = packing.problem.ranks_per_host
    option, _, _ = packing.pieces(index, choice)
    if not option.one_host or old // per_host == new // per_host:
        return choice._replace(ranks=tuple(new if rank == old else rank for rank in choice.ranks))
    # The pieces must share a host, so all of them move, to its least loaded ranks.
    first = new - new % per_host
    ranks = first + packing.load[first : first + per_host].argsort(kind="stable")[: option.count]
    if len(ranks) < option.count or any(len(held[rank]) < 2 for rank in choice.ranks):
        return None
    return choice._replace(ranks=tuple(ranks.tolist()))


def _try(packing: Packing, index: int, choice: Choice) -> bool:
    """Give the item `choice` if that is allowed, fits, and does not slow the step."""
    if not packing.allowed(index)[list(choice.ranks)].all():
        return False
    seconds = packing.seconds
    former = packing.remove(index)
    packing.add(index, choice)
    if np.all(packing.free >= 0) and packing.seconds <= seconds * (1 + 1e-12):
        return True
    packing.remove(index)
    packing.add(index, former)
    return False
