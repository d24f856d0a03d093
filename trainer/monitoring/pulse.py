"""Whether a run is still taking steps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_LEAST_SECONDS = 30
_TIMES_THE_SLOWEST = 10
_OTHER_WORK_SECONDS = 3600  # for the first step, an evaluation or a save


class Pulse:
    """A step may take `limit` seconds, or without one ten times as long as the slowest so far.

    The training thread beats, and another may ask.
    """

    def __init__(self, limit: float | None) -> None:
        self._limit = limit
        self._slowest: float | None = None  # until the first step, which may have to compile
        self._allow(_OTHER_WORK_SECONDS)

    def beat(self) -> None:
        """A step has ended."""
        since, _ = self._watch
        seconds = time.monotonic() - since
        self._slowest = 0.0 if self._slowest is None else max(self._slowest, seconds)
        self._allow_a_step()

    def begin_other_work(self) -> None:
        self._allow(_OTHER_WORK_SECONDS)

    @contextmanager
    def other_work(self) -> Iterator[None]:
        self.begin_other_work()
        yield
        self._allow_a_step()

    def stalled_for(self) -> float | None:
        """The seconds since the last sign of life, if they are too many."""
        since, allowed = self._watch
        seconds = time.monotonic() - since
        return seconds if seconds > allowed else None

    def _allow_a_step(self) -> None:
        if self._slowest is None:
            self._allow(_OTHER_WORK_SECONDS)
        else:
            self._allow(self._limit or max(_LEAST_SECONDS, _TIMES_THE_SLOWEST * self._slowest))

    def _allow(self, seconds: float) -> None:
        self._watch = time.monotonic(), max(seconds, self._limit or 0)  # one value, for threads
