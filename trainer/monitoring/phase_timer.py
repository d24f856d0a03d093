"""Where a rank's time goes: in sum, and on request as a `torch.profiler` trace."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from shardwright import stopwatch
from shardwright.trainer.monitoring.run_folder import writing

PHASES = ("data", "forward", "backward", "reduction", "optimizer", "evaluation", "checkpoint")
UNTYPICAL_STEPS = 3  # the first ones of a process allocate

_PARTS = {"data": stopwatch.DATA, "reduction": stopwatch.DENSE_SYNC, "optimizer": stopwatch.UPDATES}


class PhaseTimer:
    """`with timer("forward"):` adds to `seconds`, and marks the phase while a trace is running."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._steps = 0
        self._stopwatch = stopwatch.Stopwatch(undivided=frozenset({"dense_sync"}))
        self._profile: torch.profiler.profile | None = None

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        traced = torch.profiler.record_function(phase) if self._profile else nullcontext()
        with traced, _PARTS.get(phase) or nullcontext():
            yield
        self.seconds[phase] += time.perf_counter() - started

    def new_step(self) -> AbstractContextManager[None]:
        if self._steps == UNTYPICAL_STEPS:
            self._stopwatch.seconds.clear()
        self._steps += 1
        return self.within_step()

    def within_step(self) -> AbstractContextManager[None]:
        return self._stopwatch.running(rest="dense_compute")

    def parts(self) -> tuple[dict[str, float], int]:
        """The seconds of training steps, by the planner's parts, and the number of those steps."""
        skipped = UNTYPICAL_STEPS if self._steps > UNTYPICAL_STEPS else 0
        return dict(self._stopwatch.seconds), self._steps - skipped

    def start_trace(self) -> None:
        self._profile = torch.profiler.profile()
        self._profile.start()

    def end_trace(self, path: Path) -> None:
        """Write the trace, if one was started."""
        profile = self._profile
        self._profile = None
        if profile:
            profile.stop()
            # The profiler only logs a write that fails, and leaves a part under a name of its own.
            with writing(path), tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
                written = Path(folder, path.name)
                profile.export_chrome_trace(str(written))
                if not written.exists():
                    raise OSError("the profiler has failed, as it does on a full disk")
                written.replace(path)
