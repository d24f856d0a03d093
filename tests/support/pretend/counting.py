"""Counts what costs time on a real card: launches, and waits of the host for the device."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

_PACKAGE = "/shardwright/"
_open = []
_before_waits_end = []


@dataclass
class Counts:
    """Both are keyed by (the innermost line of the package, what happened)."""

    launches: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)

    def launches_in(self, folder):
        return sum(n for (line, _), n in self.launches.items() if line.startswith(folder))


@contextmanager
def counted():
    """Counts over all threads, while the block runs."""
    counts = Counts()
    _open.append(counts)
    try:
        yield counts
    finally:
        _open.pop()


def calling_line():
    frame = sys._getframe()
    while frame and _PACKAGE not in frame.f_code.co_filename:
        frame = frame.f_back
    if frame is None:
        return "elsewhere"
    return f"{frame.f_code.co_filename.rpartition(_PACKAGE)[2]}:{frame.f_lineno}"


def note_launch(what):
    for counts in _open:
        counts.launches[calling_line(), what] += 1


def on_wait(callback):
    _before_waits_end.append(callback)


def note_wait(what):
    """An event that another thread waits for does not hold up the step, and is not counted."""
    for callback in _before_waits_end:
        callback()
    if what == "event" and threading.current_thread() is not threading.main_thread():
        return
    for counts in _open:
        counts.waits[calling_line(), what] += 1
