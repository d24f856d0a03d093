"""Splits a stretch of time among named parts. Code marks its part, and a caller may listen."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter

_listening: ContextVar["Stopwatch | None"] = ContextVar("stopwatch", default=None)


class Stopwatch:
    """Each moment counts for the innermost part, unless it lies within one of `undivided`."""

    def __init__(self, undivided: frozenset[str] = frozenset()) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._undivided = undivided
        self._parts: list[str] = []
        self._since = 0.0

    @contextmanager
    def running(self, rest: str) -> Iterator[None]:
        """Listen to this thread. What no part claims counts for `rest`."""
        self._parts = [rest]
        self._since = perf_counter()
        token = _listening.set(self)
        try:
            yield
        finally:
            _listening.reset(token)
            self.leave()

    def enter(self, part: str) -> None:
        now = perf_counter()
        outer = self._parts[-1]
        self.seconds[outer] += now - self._since
        self._since = now
        self._parts.append(outer if outer in self._undivided else part)

    def leave(self) -> None:
        now = perf_counter()
        self.seconds[self._parts.pop()] += now - self._since
        self._since = now


class Part:
    """`with part:` marks the time for the stopwatch that is running, if there is one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        if (stopwatch := _listening.get()) is not None:
            stopwatch.enter(self._name)

    def __exit__(self, *exception: object) -> None:
        if (stopwatch := _listening.get()) is not None:
            stopwatch.leave()


# The parts of a step, by the names that the planner predicts them under.
DATA = Part("data")
LOOKUPS = Part("lookups")
EXCHANGE = Part("exchange")
DENSE_SYNC = Part("dense_sync")
UPDATES = Part("updates")
