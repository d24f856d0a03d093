"""The one folder of a run. Rank 0 alone writes it."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardwright.planner.errors import ShardwrightError

_FILES = ("config.yaml", "plan.json", "metrics.jsonl", "summary.json")


class RunFolder:
    """The files of an earlier run in the same folder move to `earlier/N/`."""

    def __init__(self, run_dir: str | None) -> None:
        self.path = Path(run_dir or time.strftime("runs/%Y%m%d-%H%M%S")).expanduser()
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            if present := [name for name in _FILES if (self.path / name).exists()]:
                numbered = (self.path / "earlier" / str(n) for n in itertools.count(1))
                earlier = next(folder for folder in numbered if not folder.exists())
                earlier.mkdir(parents=True)
                for name in present:
                    (self.path / name).rename(earlier / name)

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
