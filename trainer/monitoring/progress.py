"""What a person sees of a run: one bar on a terminal, plain lines elsewhere."""

import errno
import os
import time
from collections import deque
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from shardwright.file_io import file_errors

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_FRAMES = 0.2


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit here, and the steps since the last checkpoint would be lost."""
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def _printing() -> AbstractContextManager[None]:
    return file_errors("cannot write to standard output")


class Display:
    """Shows the step, loss and rate of a run of `steps` steps. Enter it to start the bar."""

    def __init__(self, steps: int) -> None:
        self._console = _Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._steps = steps
        # The loss, samples and seconds of each recent step.
        self._recent: deque[tuple[float, int, float]] = deque(maxlen=50)
        self._last_shown = time.monotonic()
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}"),
            console=self._console,
            auto_refresh=False,  # a drawing thread would take time from the rank
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=steps)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        with _printing():
            self._console.print(text)

    def advance(self, step: int, loss: float, samples: int, seconds: float) -> None:
        self._recent.append((loss, samples, seconds))
        waited = time.monotonic() - self._last_shown
        if self._bar.disable:
            due = waited > _SECONDS_BETWEEN_LINES or step % max(1, self._steps // 10) == 0
        else:
            due = waited > _SECONDS_BETWEEN_FRAMES
        if not due and step < self._steps:
            return
        self._last_shown = time.monotonic()
        mean_loss, rate, seconds_left = self.recent(step)
        left = timedelta(seconds=round(seconds_left))
        text = (
            f"step {step:,}/{self._steps:,}  loss {mean_loss:.4f}  "
            f"{rate:,.0f} samples/s  {left} left"
        )
        if self._bar.disable:
            self.say(text)
        else:
            with _printing():
                self._bar.update(self._task, completed=step, description=text, refresh=True)

    def recent(self, step: int) -> tuple[float, float, float]:
        """The mean loss and the samples a second of recent steps, and the seconds left."""
        losses, samples, seconds = zip(*self._recent, strict=True)
        count = len(self._recent)
        mean_samples = sum(samples) / count
        mean_seconds = sum(seconds) / count
        return sum(losses) / count, mean_samples / mean_seconds, (self._steps - step) * mean_seconds
