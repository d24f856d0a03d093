"""Branch and bound, for problems small enough to settle."""

from itertools import accumulate, combinations

from shardwright.planner.search.problem import Choice, Option, Problem

_TOLERANCE = 0.004  # branches that cannot win by more than this share are cut


class BranchAndBound:
    """Looks for a solution faster than `seconds`, and gives up after `budget` branches."""

    def __init__(self, problem: Problem, seconds: float, budget: int) -> None:
        self._problem, self._limit, self._budget = problem, seconds * (1 - _TOLERANCE), budget
        self._ranks = ranks = len(problem.room)
        self._options = [
            sorted(enumerate(item.options), key=lambda pair: pair[1].total_seconds(ranks))
            for item in problem.items
        ]
        seconds_of = [own[0][1].total_seconds(ranks) for own in self._options]
        size_of = [min(o.total_size(ranks) for o in item.options) for item in problem.items]
        scales = sum(seconds_of) or 1, sum(problem.room) or 1
        self._order = sorted(
            range(len(seconds_of)),
            key=lambda i: -max(seconds_of[i] / scales[0], size_of[i] / scales[1]),
        )
        self._seconds_left, self._size_left = (
            [*accumulate((least[i] for i in reversed(self._order)), initial=0.0)][::-1]
            for least in (seconds_of, size_of)
        )
        # Ranks that no host or pin tells apart are interchangeable while their loads are equal.
        self._traits = [
            (rank // problem.ranks_per_host, *(rank in i.ranks for i in problem.items if i.ranks))
            for rank in range(ranks)
        ]
        self._path: dict[int, Choice] = {}
        self._best: list[Choice] | None = None

    def solve(self) -> list[Choice] | None:
        self._branch(0, [0.0] * self._ranks, list(self._problem.room))
        return self._best

    def _branch(self, depth: int, load: list[float], free: list[float]) -> None:
        if depth == len(self._order):
            self._best = [self._path[index] for index in range(depth)]
            self._limit = max(load) * (1 - _TOLERANCE)
            return
        index = self._order[depth]
        seconds, room = (
            sum(load) + self._seconds_left[depth + 1],
            sum(free) - self._size_left[depth + 1],
        )
        for number, option in self._options[index]:
            if option.total_size(self._ranks) > room or option.common_size > min(free):
                continue
            for ranks in self._placements(index, option, load, free):
                if (
                    self._budget <= 0
                    or (seconds + option.total_seconds(self._ranks)) / self._ranks >= self._limit
                ):
                    return
                self._budget -= 1
                new_load = [each + option.common_seconds for each in load]
                new_free = [each - option.common_size for each in free]
                for rank in ranks:
                    new_load[rank] += option.seconds
                    new_free[rank] -= option.size
                if max(new_load) < self._limit:
                    self._path[index] = Choice(number, ranks)
                    self._branch(depth + 1, new_load, new_free)

    def _placements(
        self, index: int, option: Option, load: list[float], free: list[float]
    ) -> list[tuple[int, ...]]:
        latest, needed = (
            self._limit - option.seconds - option.common_seconds,
            option.size + option.common_size,
        )
        pool = self._problem.items[index].ranks or range(self._ranks)
        open_ranks = sorted(
            (r for r in pool if load[r] < latest and free[r] >= needed), key=load.__getitem__
        )
        distinct: dict[object, tuple[int, ...]] = {}
        for ranks in combinations(open_ranks, option.count):
            if not option.one_host or len({self._traits[rank][0] for rank in ranks}) == 1:
                distinct.setdefault(
                    tuple((load[r], free[r], self._traits[r]) for r in ranks), ranks
                )
        return list(distinct.values())
