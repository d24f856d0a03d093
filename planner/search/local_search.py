"""Local search: swap pieces between ranks, and lay single items out anew."""

from typing import NamedTuple

import numpy as np

from shardwright.planner.search.packing import Packing
from shardwright.planner.search.problem import Choice

_GAIN = 1e-4  # a smaller share of the slowest rank's time is not worth a move
_MOST_PARTNERS = 150_000  # pieces that the moves of one search consider, which bounds its time
_CANDIDATES_PER_SWAP = 12  # pieces of the worst rank that one move considers


class _Pieces(NamedTuple):
    """Each array is [pieces]."""

    items: np.ndarray
    ranks: np.ndarray
    seconds: np.ndarray
    sizes: np.ndarray
    host_bound: np.ndarray  # the piece must stay on its host


def swap_search(packing: Packing, moves: int, *, deadline: float | None = None) -> None:
    """Move or swap pieces off the slowest rank while that helps.

    With a `deadline`, off the fullest rank instead, and no rank's time may pass the deadline.
    """
    items, ranks, seconds, sizes, host_bound = _pieces(packing)
    real_pieces = len(items) - packing.ranks
    # [items + 1, ranks]: where a piece of the item may move. The last row is for the empty pieces.
    allowed = np.ones((len(packing.choices) + 1, packing.ranks), dtype=bool)
    for index, (item, choice) in enumerate(
        zip(packing.problem.items, packing.choices, strict=True)
    ):
        if item.ranks is not None:
            allowed[index] = packing.allowed(index)
        allowed[index, list(choice.ranks if choice else ())] = False
    hosts = np.arange(packing.ranks) // packing.problem.ranks_per_host
    room = packing.room - packing.common_size
    if deadline is None:
        level = packing.load
        amount = seconds
        scale = np.ones(packing.ranks)
    else:
        level = packing.used
        amount = sizes
        scale = np.maximum(room, 1)
    latest = np.inf if deadline is None else deadline - packing.common_seconds
    for _ in range(min(moves, _MOST_PARTNERS // len(items))):
        worst = int((level / scale).argmax())
        candidates = np.flatnonzero(ranks[:real_pieces] == worst)
        if len(candidates) > _CANDIDATES_PER_SWAP:
            stride = -(-len(candidates) // _CANDIDATES_PER_SWAP)
            candidates = candidates[amount[candidates].argsort()][::stride]
        if not len(candidates):
            break
        # [candidates, pieces]: what the partner piece's rank gains in the swap.
        time = seconds[candidates, None] - seconds
        size = sizes[candidates, None] - sizes
        shift = time if deadline is None else size
        possible = allowed[items[candidates, None], ranks] & allowed[items, worst] & (shift > 0)
        free = room - packing.used
        possible &= (size <= free[ranks]) & (-size <= free[worst])
        possible &= (packing.load[ranks] + time <= latest) & (packing.load[worst] - time <= latest)
        possible &= ~(host_bound[candidates, None] | host_bound) | (hosts[ranks] == hosts[worst])
        after = np.maximum(
            (level[worst] - shift) / scale[worst], (level[ranks] + shift) / scale[ranks]
        )
        row, partner = np.unravel_index(np.where(possible, after, np.inf).argmin(), after.shape)
        must_reach = level[worst] / scale[worst] * (1 - _GAIN)
        if not possible[row, partner] or after[row, partner] > must_reach:
            break
        target = int(ranks[partner])
        for piece, old, new in ((candidates[row], worst, target), (partner, target, worst)):
            if piece < real_pieces:
                index = int(items[piece])
                ranks[piece] = new
                packing.move(index, old, new, seconds[piece], sizes[piece])
                allowed[index, old] = True
                allowed[index, new] = False


def _pieces(packing: Packing) -> _Pieces:
    """The pieces of all items.

    An empty piece on each rank follows, so that a move is a swap too.
    """
    rows: list[tuple[float, ...]] = []
    for index, choice in enumerate(packing.choices):
        assert choice is not None
        option, seconds, sizes = packing.pieces(index, choice)
        if isinstance(seconds, np.ndarray) and isinstance(sizes, np.ndarray):
            rows += [(index, *piece, 0) for piece in zip(choice.ranks, seconds, sizes, strict=True)]
        else:
            rows += [(index, r, option.seconds, option.size, option.one_host) for r in choice.ranks]
    rows += [(len(packing.choices), rank, 0, 0, 0) for rank in range(packing.ranks)]
    items, ranks, all_seconds, all_sizes, host_bound = np.array(rows, dtype=np.float64).T.copy()
    return _Pieces(
        items.astype(int), ranks.astype(int), all_seconds, all_sizes, host_bound.astype(bool)
    )


def relayout(packing: Packing, trials: int) -> bool:
    """Give items, those on the slowest rank first, any better option or ranks. True if one did."""
    improved = False
    worst = int(packing.load.argmax())
    on_worst = [choice is not None and worst in choice.ranks for choice in packing.choices]
    for index in sorted(range(len(on_worst)), key=lambda index: not on_worst[index]):
        if trials <= 0:
            break
        best_norm = _p_norm_load(packing.load + packing.common_seconds)
        limit = packing.seconds
        best = former = packing.remove(index)
        load = packing.load + packing.common_seconds
        free = packing.free
        least, most = float(load.min()), float(load.max())
        tightest = float(free.min())
        for number, option in enumerate(packing.problem.items[index].options):
            if max(most, least + option.seconds) + option.common_seconds > limit * (1 + 1e-12):
                continue
            trials -= 1
            ranks = packing.best_ranks(index, option, load, free - option.common_size)
            if ranks is not None and option.common_size <= tightest:
                after = load + option.common_seconds
                after[list(ranks)] += option.seconds
                if after.max() <= limit:
                    norm = _p_norm_load(after)
                    if norm < best_norm * (1 - _GAIN):
                        best = Choice(number, ranks)
                        best_norm = norm
        packing.add(index, best)
        if best is not former:
            improved = True
    return improved


def _p_norm_load(load: np.ndarray) -> float:
    """Near the largest of `load` [ranks], but lower when fewer ranks come close to it."""
    top = float(load.max())
    return top * float(((load / top) ** 8).sum()) ** (1 / 8) if top > 0 else 0.0
