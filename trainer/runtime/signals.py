"""The signals that ask a command to stop at its next safe point. This needs no torch."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
STOPPED_STATUSES = tuple(128 + number for number in STOP_SIGNALS)  # as a shell reports them


@contextmanager
def noting_stop_signals(received: list[int]) -> Iterator[None]:
    """Within the body, a stop signal is appended to `received`, and ends nothing."""
    with ExitStack() as restore:
        for stop in STOP_SIGNALS:
            previous = signal.signal(stop, lambda number, _: received.append(number))
            restore.callback(signal.signal, stop, previous)
        yield
