"""Branch and bound, for problems small enough to settle."""

from itertools import accumulate, combinations

from shardwright.planner.search.problem import Choice, Option, Problem

_TOLERANCE = 0.004  # branches that cannot win by more than this share are cut


class BranchAndBound:
    """Looks for a solution faster than `seconds`, and gives up after `budget` branches."""

    def __init__(self, problem: Problem, seconds: float, budget: int) -> None:
        self._problem = problem
        self._limit = seconds * (1 - _TOLERANCE)
        self._budget = budget
        self._ranks = ranks = len(problem.room)
        # For each item, (option number, option) pairs with the cheapest first.
        self._options = [
            sorted(enumerate(item.options), key=lambda pair: pair[1].total_seconds(ranks))
            for item in problem.items
        ]
        least_seconds = [
            min(option.total_seconds(ranks) for option in item.options) for item in problem.items
        ]
        least_size = [
            min(option.total_size(ranks) for option in item.options) for item in problem.items
        ]
        time_scale = sum(least_seconds) or 1
        size_scale = sum(problem.room) or 1
        self._order = sorted(
            range(len(problem.items)),
            key=lambda i: -max(least_seconds[i] / time_scale, least_size[i] / size_scale),
        )
        # By depth, the least that the items from that depth on will take.
        self._seconds_left = _suffix_sums([least_seconds[i] for i in self._order])
        self._size_left = _suffix_sums([least_size[i] for i in self._order])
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
        other_seconds = sum(load) + self._seconds_left[depth + 1]
        room = sum(free) - self._size_left[depth + 1]
        for number, option in self._options[index]:
            if option.total_size(self._ranks) > room or option.common_size > min(free):
                continue
            for ranks in self._placements(index, option, load, free):
                mean_load = (other_seconds + option.total_seconds(self._ranks)) / self._ranks
                if self._budget <= 0 or mean_load >= self._limit:
                    return
                self._budget -= 1
                new_load = [seconds + option.common_seconds for seconds in load]
                new_free = [size - option.common_size for size in free]
                for rank in ranks:
                    new_load[rank] += option.seconds
                    new_free[rank] -= option.size
                if max(new_load) < self._limit:
                    self._path[index] = Choice(number, ranks)
                    self._branch(depth + 1, new_load, new_free)

    def _placements(
        self, index: int, option: Option, load: list[float], free: list[float]
    ) -> list[tuple[int, ...]]:
        """Sets of ranks that can take the option's pieces, without interchangeable repeats."""
        max_load = self._limit - option.seconds - option.common_seconds
        needed = option.size + option.common_size
        allowed = self._problem.items[index].ranks or range(self._ranks)
        candidates = [rank for rank in allowed if load[rank] < max_load and free[rank] >= needed]
        candidates.sort(key=load.__getitem__)
        per_host = self._problem.ranks_per_host
        distinct: dict[object, tuple[int, ...]] = {}
        for ranks in combinations(candidates, option.count):
            if not option.one_host or len({rank // per_host for rank in ranks}) == 1:
                key = tuple((load[rank], free[rank], self._traits[rank]) for rank in ranks)
                distinct.setdefault(key, ranks)
        return list(distinct.values())


def _suffix_sums(values: list[float]) -> list[float]:
    """The sum of `values[i:]` for each i, and then 0."""
    return list(accumulate(reversed(values), initial=0.0))[::-1]
