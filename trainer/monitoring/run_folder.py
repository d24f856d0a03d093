"""The one folder of a run. Rank 0 alone writes these files."""

import itertools
import json
import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shardwright.errors import ShardwrightError
from shardwright.file_io import file_errors, replacing
from shardwright.urls import is_url

RUN_FILES = ("config.yaml", "plan.json", "metrics.jsonl", "summary.json", "tensorboard")
_LOCK_SECONDS = 3  # the rank of a restarted job may still be dying
_GO_ON = "The same command, with this run_dir, goes on from the last checkpoint, if there is one."


def how_to_go_on(folder: Path | str, *, was_named: bool) -> str:
    """Advice after a stop. A command that names no run_dir gets a new folder each time."""
    if was_named:
        return "With the same run_dir, the same command goes on from here."
    return f"To go on, add run_dir={folder} to the same command."


def writing(path: Path) -> AbstractContextManager[None]:
    """Raise an OSError of the body as the failure to write `path`, a file of the run."""
    return file_errors(f"run_dir: cannot write {path}", _GO_ON)


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, but for those that a kill or a full disk has torn."""
    path = run / "metrics.jsonl"
    with file_errors(f"run_dir: cannot read {path}", "The run does not need it: move it away."):
        lines = path.read_bytes().splitlines() if path.exists() else []
    records = []
    for line in lines:
        with suppress(ValueError):
            match json.loads(line):
                case {"step": int(), "loss": float() | int()} as record:
                    records.append(record)
    return records


class RunFolder:
    """Locked until `unlock`, or until the process ends."""

    def __init__(self, run_dir: str | None) -> None:
        if is_url(run_dir):
            raise ShardwrightError(
                f"run_dir must be a folder. For a copy in a store: checkpoint.mirror={run_dir}"
            )
        self.path = Path(run_dir or time.strftime("runs/%Y%m%d-%H%M%S")).expanduser()
        self._assets = self.path / "checkpoints" / ".assets"
        with file_errors(f"run_dir: cannot write {self.path}", "run_dir=FOLDER names another."):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / ".lock")
            try:
                self._lock.acquire(timeout=_LOCK_SECONDS)
            except Timeout:
                raise ShardwrightError(f"run_dir: another job is running in {self.path}") from None

    def unlock(self) -> None:
        if self._lock.is_locked:
            shutil.rmtree(self._assets, ignore_errors=True)
        self._lock.release()

    def hold_assets(self, assets: Sequence[Path]) -> list[Path]:
        """Copies that last until `unlock`, so that the run can save after the cache is cleared.

        They lie among the checkpoints, so a run that could not save fails before it trains.
        """
        with writing(self._assets.parent):
            shutil.rmtree(self._assets, ignore_errors=True)
            self._assets.mkdir(parents=True)
        copies = []
        for asset in assets:
            with file_errors(f"run_dir: cannot copy {asset} to {self._assets}", _GO_ON):
                copies.append(shutil.copyfile(asset, self._assets / asset.name))
        return copies

    def start_over(self) -> None:
        """Move the files of an earlier run, which left no checkpoint, to `earlier/N/`."""
        with writing(self.path / "earlier"):
            present = [name for name in RUN_FILES if (self.path / name).exists()]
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
        with writing(self.path / name), replacing(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8")

    def log(self, record: dict[str, Any]) -> None:
        path = self.path / "metrics.jsonl"
        with writing(path), path.open("a") as file:
            file.write(json.dumps(record) + "\n")
