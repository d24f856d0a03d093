"""Where a rank's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

PHASES = ("data", "forward", "backward", "optimizer", "evaluation", "checkpoint")


class Phases:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started
