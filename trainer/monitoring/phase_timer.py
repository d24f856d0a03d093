"""Where a rank's time goes: in sum, and on request as a `torch.profiler` trace."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from shardwright.trainer.monitoring.run_folder import writing

PHASES = ("data", "forward", "backward", "reduction", "optimizer", "evaluation", "checkpoint")


class PhaseTimer:
    """`with timer("forward"):` adds to `seconds`, and marks the phase while a trace is running."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._profile: torch.profiler.profile | None = None

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        with torch.profiler.record_function(phase) if self._profile else nullcontext():
            yield
        self.seconds[phase] += time.perf_counter() - started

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
