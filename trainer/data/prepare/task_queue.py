"""Tasks that any number of workers share through a folder, and that outlive a kill.

A worker takes a task by locking it, and a task is done once its result is on disk. So workers need
no messages, may start or die at any time, and may be on any host that sees the folder.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shardwright.errors import ShardwrightError, error_to_json
from shardwright.file_io import explain, fsync
from shardwright.trainer.data.prepare import entry
from shardwright.trainer.runtime.process import keep_freed_memory

REFUSED = 3  # the exit status of a worker that met bad input
_RESULTS_VERSION = 2  # of the tasks' results and scratch files; those of another are made anew


class FileTaskQueue:
    """Files written to `output` become `folder` at `finish`. The rest of `scratch` then goes.

    A task is free, taken (a worker holds TASK.lock) or done (TASK.json holds its result). The task
    of a worker that dies is free again. A task passes each file that it writes through `writes`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.scratch = folder.with_suffix(".partial")
        self.output = self.scratch / "output"
        self.undigested: tuple[str, ...] = ()  # files that describe the data, and may change alone
        self._written: set[Path] = set()  # by the task under way

    def writes(self, path: Path) -> Path:
        """Returns `path`, which is flushed to disk before the task under way counts as done."""
        self._written.add(path)
        return path

    def done(self, task: str) -> bool:
        return (self.scratch / f"{task}.json").exists()

    def result(self, task: str) -> Any:
        return json.loads((self.scratch / f"{task}.json").read_text())["result"]

    def attempt(self, task: str, work: Callable[[], Any], *, wait: bool = False) -> bool:
        """Do the task, unless it is done or, without `wait`, taken. Returns whether it is done."""
        if self.done(task):
            return True
        try:
            with FileLock(self.scratch / f"{task}.lock", timeout=-1 if wait else 0):
                if self.folder.exists():
                    raise FileExistsError(self.folder)
                if not self.done(task):
                    self._mark_done(task, work())
        except Timeout:
            return False
        return True

    def _mark_done(self, task: str, result: Any) -> None:
        """A marker that outlives a power cut must not vouch for data that did not."""
        sizes = {}
        while self._written:
            path = self._written.pop()
            fsync(path)
            sizes[str(path.relative_to(self.scratch))] = path.stat().st_size
        self._write_json(
            f"{task}.json", {"version": _RESULTS_VERSION, "result": result, "sizes": sizes}
        )

    def recover(self) -> None:
        """Remove `folder` if it is damaged, and free each task whose marker or files are."""
        self.scratch.mkdir(parents=True, exist_ok=True)
        with FileLock(self.scratch / "recover.lock"):
            if self.folder.exists() and not entry.is_whole(self.folder):
                print(f"warning: {self.folder} is damaged, and is prepared anew", file=sys.stderr)
                self.folder.rename(self.scratch / f"damaged_{os.urandom(8).hex()}")
            for damaged in self.scratch.glob("damaged_*"):
                shutil.rmtree(damaged, ignore_errors=True)
            for marker in self.scratch.glob("*.json"):
                try:
                    content = json.loads(marker.read_bytes())
                    is_current = content["version"] == _RESULTS_VERSION
                    whole = is_current and entry.are_whole(self.scratch, content["sizes"])
                except (ValueError, LookupError, TypeError):
                    whole = False
                if not whole:
                    marker.unlink()

    def once(self, task: str, work: Callable[[], Any]) -> Any:
        """The task's result, from whichever worker came first."""
        self.attempt(task, work, wait=True)
        return self.result(task)

    def share(self, stage: str, tasks: Mapping[str, Callable[[], Any]]) -> None:
        """Return when all tasks are done, having done those that no other worker took."""
        for wait in (False, True):
            for number, (task, work) in enumerate(tasks.items()):
                if not (wait or self.done(task)):
                    self.report(stage, number / len(tasks))
                self.attempt(task, work, wait=wait)

    def report(self, stage: str, fraction: float) -> None:
        """Record which fraction of `stage` is done, for `progress` to read."""
        self._write_json("progress", [stage, fraction])

    def progress(self) -> tuple[str, float] | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            stage, fraction = json.loads((self.scratch / "progress").read_text())
            return stage, fraction
        return None

    def finish(self) -> None:
        """Seal the output files, and move them into place."""
        with FileLock(self.scratch / "finish.lock"):
            if not self.folder.exists():
                entry.seal(self.output, self.undigested)
                self.output.rename(self.folder)

    def _write_json(self, name: str, value: object) -> None:
        """Write a file in `scratch` atomically, so that no reader sees half of it."""
        partial = self.scratch / f".{os.urandom(8).hex()}"
        partial.write_text(json.dumps(value))
        partial.replace(self.scratch / name)


def run(build: Callable[[Any, list[Path], FileTaskQueue], None], order: Any, folder: Path) -> None:
    """Work on `folder` until it exists. `order` is the request and the files."""
    queue = FileTaskQueue(folder)
    try:
        queue.output.mkdir(parents=True, exist_ok=True)
        request, files = order
        build(request, list(map(Path, files)), queue)
        queue.finish()
    except Exception as error:
        if folder.exists():  # another worker has finished, and has cleared up under this one
            return
        if isinstance(error, OSError):
            raise cannot_write(folder.parent, error) from None
        raise
    finally:
        if folder.exists():
            shutil.rmtree(queue.scratch, ignore_errors=True)


def serve(build: Callable[[Any, list[Path], FileTaskQueue], None]) -> None:
    """The main function of a worker that `cache.prepared` starts."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    keep_freed_memory()
    order = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        run(build, order, Path(sys.argv[1]))
    except ShardwrightError as error:
        print("\n" + json.dumps(error_to_json(error)), flush=True)
        os._exit(REFUSED)


def _end_with_parent() -> None:
    """Exit once standard input closes, as it does when the parent dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def cannot_write(cache: Path, error: OSError) -> ShardwrightError:
    file = f" ({error.filename})" if error.filename not in (None, str(cache)) else ""
    return explain(
        error,
        f"data.cache_dir: cannot prepare data in {cache}{file}",
        "The same command goes on from here, and data.cache_dir=FOLDER prepares elsewhere.",
    )
