"""The one folder of a run. Rank 0 alone writes these files."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shardwright.errors import ShardwrightError

_FILES = ("config.yaml", "plan.json", "metrics.jsonl", "summary.json", "tensorboard")
_LOCK_SECONDS = 3  # the rank of a restarted job may still be dying


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl. One that a kill or a full disk cut short is left out."""
    path = run / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith(b"}\n") and line.startswith(b"{")]


class RunFolder:
    """Locked until `unlock`, or until the process ends."""

    def __init__(self, run_dir: str | None) -> None:
        self.path = Path(run_dir or time.strftime("runs/%Y%m%d-%H%M%S")).expanduser()
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / ".lock")
            try:
                self._lock.acquire(timeout=_LOCK_SECONDS)
            except Timeout:
                raise ShardwrightError(f"run_dir: another job is running in {self.path}") from None

    def unlock(self) -> None:
        self._lock.release()

    def start_over(self) -> None:
        """Move the files of an earlier run, which left no checkpoint, to `earlier/N/`."""
        with self._writing():
            present = [name for name in _FILES if (self.path / name).exists()]
            if present:
                numbered = (self.path / "earlier" / str(n) for n in itertools.count(1))
                earlier = next(folder for folder in numbered if not folder.exists())
                earlier.mkdir(parents=True)
                for name in present:
                    (self.path / name).rename(earlier / name)

    def go_back_to(self, step: int) -> None:
        """Forget what was logged after the checkpoint of `step`, since it will be logged again."""
        kept = (json.dumps(line) + "\n" for line in read_metrics(self.path) if line["step"] <= step)
        self.write("metrics.jsonl", "".join(kept))

    def write(self, name: str, text: str) -> None:
        """The file appears whole or not at all."""
        with self._writing():
            partial = self.path / f".{name}.partial"
            partial.write_text(text, encoding="utf-8")
            partial.replace(self.path / name)

    def log(self, record: dict[str, Any]) -> None:
        with self._writing(), (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShardwrightError(f"run_dir: cannot write {self.path}: {error.strerror}") from None
