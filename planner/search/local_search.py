"""Local search: trade pieces between ranks, and lay single items out anew."""

import numpy as np

from shardwright.planner.search.packing import Packing
from shardwright.planner.search.problem import Choice

_GAIN = 1e-4  # a smaller share of the slowest rank's time is not worth a move
_PIECES_A_TRADE = 12


def swap_search(packing: Packing, moves: int, *, deadline: float | None = None) -> None:
    """Move or swap pieces off the slowest rank while that helps.

    With a `deadline`, off the fullest rank instead, and no rank's time may pass the deadline.
    """
    items, ranks, seconds, sizes, bound = _pieces(packing)
    real = len(items) - packing.ranks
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
        level, amount, scale = packing.load, seconds, np.ones(packing.ranks)
    else:
        level, amount, scale = packing.used, sizes, np.maximum(room, 1)
    latest = np.inf if deadline is None else deadline - packing.common_seconds
    for _ in range(moves):
        worst = int((level / scale).argmax())
        own = np.flatnonzero(ranks[:real] == worst)
        if len(own) > _PIECES_A_TRADE:
            own = own[amount[own].argsort()][:: -(-len(own) // _PIECES_A_TRADE)]
        if not len(own):
            break
        # [own piece, partner]: what the partner's rank gains in the exchange.
        time, size = seconds[own, None] - seconds, sizes[own, None] - sizes
        shift = time if deadline is None else size
        possible = allowed[items[own, None], ranks] & allowed[items, worst] & (shift > 0)
        possible &= (size <= (room - packing.used)[ranks]) & (-size <= (room - packing.used)[worst])
        possible &= (packing.load[ranks] + time <= latest) & (packing.load[worst] - time <= latest)
        possible &= ~(bound[own, None] | bound) | (hosts[ranks] == hosts[worst])
        after = np.maximum(
            (level[worst] - shift) / scale[worst], (level[ranks] + shift) / scale[ranks]
        )
        row, partner = np.unravel_index(np.where(possible, after, np.inf).argmin(), after.shape)
        if not possible[row, partner] or after[row, partner] > level[worst] / scale[worst] * (
            1 - _GAIN
        ):
            break
        target = int(ranks[partner])
        for piece, old, new in ((own[row], worst, target), (partner, target, worst)):
            if piece < real:
                index, ranks[piece] = int(items[piece]), new
                choice = packing.remove(index)
                moved = tuple(new if rank == old else rank for rank in choice.ranks)
                packing.add(index, choice._replace(ranks=moved))
                allowed[index, old], allowed[index, new] = True, False


def _pieces(packing: Packing) -> tuple[np.ndarray, ...]:
    """Each piece's item, rank, seconds, size and whether it is bound to its host.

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
    items, ranks, all_seconds, all_sizes, bound = np.array(rows, dtype=np.float64).T.copy()
    return items.astype(int), ranks.astype(int), all_seconds, all_sizes, bound.astype(bool)


def relayout(packing: Packing, trials: int) -> bool:
    """Give items, those on the slowest rank first, any better option or ranks. True if one did."""
    improved, worst = False, int(packing.load.argmax())
    order = sorted(
        enumerate(packing.choices), key=lambda c: c[1] is None or worst not in c[1].ranks
    )
    for index, _ in order:
        if trials <= 0:
            break
        strain, limit = _p_norm_load(packing.load + packing.common_seconds), packing.seconds
        best = former = packing.remove(index)
        load, free = packing.load + packing.common_seconds, packing.free
        least, most, tightest = float(load.min()), float(load.max()), float(free.min())
        for number, option in enumerate(packing.problem.items[index].options):
            if max(most, least + option.seconds) + option.common_seconds > limit * (1 + 1e-12):
                continue
            trials -= 1
            ranks = packing.best_ranks(index, option, load, free - option.common_size)
            if ranks is not None and option.common_size <= tightest:
                after = load + option.common_seconds
                after[list(ranks)] += option.seconds
                if after.max() <= limit and (new := _p_norm_load(after)) < strain * (1 - _GAIN):
                    best, strain = Choice(number, ranks), new
        packing.add(index, best)
        improved |= best is not former
    return improved


def _p_norm_load(load: np.ndarray) -> float:
    """Near the largest load, but lower when fewer ranks come close to it."""
    top = float(load.max())
    return top * float(((load / top) ** 8).sum()) ** (1 / 8) if top > 0 else 0.0
