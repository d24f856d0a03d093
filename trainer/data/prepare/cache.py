"""The cache of prepared data. Workers fill it, so that their memory is no part of a rank's."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import Progress

from shardwright.errors import ShardwrightError, error_from_json
from shardwright.host import cache_home, own_cores
from shardwright.trainer.data.prepare.task_queue import REFUSED, FileTaskQueue, cannot_write

_BYTES_A_WORKER = 2**23  # less input is done before another worker has started
_QUIET_SECONDS, _SECONDS_BETWEEN_LINES = 2, 10

# A cache key holds its worker's name. These were once module paths, and must not follow the
# modules: another name would orphan every cache.
_NAME_IN_KEY = {
    "shardwright.trainer.data.click.encode.worker": "shardwright.trainer.data.encode",
    "shardwright.trainer.data.text.tokenizing": "shardwright.trainer.data.tokenizing",
}


def prepared(
    cache_dir: str | None, files: Sequence[Path], module: str, request: object, *, shared: bool
) -> Path:
    """The folder that `module` fills for this request, made now unless the files were seen before.

    The module calls `workshop.serve`. If its work can be `shared`, each of our cores takes a part.
    """
    cache = Path(cache_dir or cache_home()).expanduser()
    order = {
        "module": _NAME_IN_KEY[module],
        "request": request,
        "paths": [str(f.resolve()) for f in files],
    }
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    folder = cache / f"{_key(order)}-{_key(stamps)}"
    if folder.exists():
        return folder
    queue = FileTaskQueue(folder)
    wanted = 1 + sum(size for size, _ in stamps) // _BYTES_A_WORKER if shared else 1
    try:
        for begun in cache.glob(f"{_key(order)}-*.partial"):
            if begun != queue.scratch:  # on files that have changed since
                shutil.rmtree(begun, ignore_errors=True)
        cache.mkdir(parents=True, exist_ok=True)
        _work(queue, module, [request, list(map(str, files))], min(wanted, own_cores()))
    except OSError as error:
        raise cannot_write(cache, error) from None
    return folder


def _key(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _work(queue: FileTaskQueue, module: str, order: object, count: int) -> None:
    command = [sys.executable, "-m", module, str(queue.folder)]
    # Arrow's own allocator hands each block's memory back, and then faults it in anew.
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        workers: dict[subprocess.Popen[bytes], IO[bytes]] = {}
        for _ in range(count):
            said = stack.enter_context(tempfile.TemporaryFile())
            worker = stack.enter_context(
                subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=said, stderr=said, env=environment
                )
            )
            stack.callback(worker.kill)
            workers[worker] = said
        for worker in workers:
            assert worker.stdin is not None
            worker.stdin.write(json.dumps(order).encode() + b"\n")
            worker.stdin.flush()
        display = stack.enter_context(_Display(queue))
        while workers:
            time.sleep(0.02)
            display.update()
            for worker in [each for each in workers if each.poll() is not None]:
                _check(worker.returncode, workers.pop(worker))


def _check(status: int, said: IO[bytes]) -> None:
    said.seek(0)
    text = said.read().decode(errors="replace")
    if status == REFUSED:
        raise error_from_json(json.loads(text.splitlines()[-1]))
    if status < 0:
        raise ShardwrightError(
            "preparing the data was killed, perhaps for lack of memory. The same command resumes."
        )
    if status:
        raise RuntimeError(f"preparing the data failed:\n{text}")


class _Display(ExitStack):
    """On the first rank's standard error: a bar on a terminal, and plain lines elsewhere."""

    def __init__(self, queue: FileTaskQueue) -> None:
        super().__init__()
        self._queue, self._console = queue, Console(stderr=True, highlight=False)
        self._due = time.monotonic() + _QUIET_SECONDS
        self._bar: Progress | None = None

    def update(self) -> None:
        if time.monotonic() < self._due or os.environ.get("RANK", "0") != "0":
            return
        if (progress := self._queue.progress()) is None:
            return
        title, share = f"Preparing the data: {progress[0]}", progress[1]
        if not self._console.is_terminal:
            self._console.print(f"{title}, {share:.0%}")
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
            return
        if self._bar is None:
            self._bar = self.enter_context(Progress(console=self._console, transient=True))
            self._bar.add_task(title, total=1)
        self._bar.update(self._bar.task_ids[0], description=title, completed=share)
