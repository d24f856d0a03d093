"""The cache of prepared data. Workers fill it, so that their memory is no part of a rank's."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from shardwright.errors import ShardwrightError, error_from_json, listing
from shardwright.file_io import file_errors
from shardwright.host import own_cores
from shardwright.trainer.cache_entries import cache_folder, hold, short_digest
from shardwright.trainer.data.prepare import entry
from shardwright.trainer.data.prepare.task_queue import REFUSED, FileTaskQueue, cannot_write
from shardwright.trainer.runtime.first_rank import is_first_rank

_BYTES_PER_WORKER = 2**23  # less input is done before another worker has started
_QUIET_SECONDS = 2  # before any progress is shown
_SECONDS_BETWEEN_LINES = 10

# A cache key holds its worker's name. Some look like module paths, but none may follow its
# module: another name would orphan every cache.
_NAME_IN_KEY = {
    "shardwright.trainer.data.click.encode.worker": "shardwright.trainer.data.encode",
    "shardwright.trainer.data.text.tokenizing": "shardwright.trainer.data.tokenizing",
    "shardwright.trainer.data.interactions.prepare.worker": "interactions",
}


def prepared(
    cache_dir: str | None, files: Sequence[Path], module: str, request: object, *, shared: bool
) -> Path:
    """The folder that `module` fills for this request, made now unless the cache has it whole.

    The module calls `task_queue.serve`. If its work can be `shared`, up to one worker runs on each
    of this process's cores.
    """
    cache = cache_folder(cache_dir)
    identity = {
        "module": _NAME_IN_KEY[module],
        "request": request,
        "paths": [str(path.resolve()) for path in files],
    }
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    folder = cache / f"{short_digest(identity)}-{short_digest(stamps)}"
    hold(folder, listing(map(str, files), 1))
    with file_errors(f"data.cache_dir: cannot read {folder}", "Another data.cache_dir will do."):
        if entry.is_whole(folder):
            return folder
    queue = FileTaskQueue(folder)
    worker_count = 1
    if shared:
        worker_count += sum(size for size, _ in stamps) // _BYTES_PER_WORKER
    try:
        for scratch in cache.glob(f"{short_digest(identity)}-*.partial"):
            if scratch != queue.scratch:  # begun on files that have changed since
                shutil.rmtree(scratch, ignore_errors=True)
        queue.recover()
        job = [request, list(map(str, files))]
        _run_workers(queue, module, job, min(worker_count, own_cores()))
    except OSError as error:
        if not entry.is_whole(folder):  # else another job has finished, and has cleared up
            raise cannot_write(cache, error) from None
    return folder


def _run_workers(queue: FileTaskQueue, module: str, job: object, count: int) -> None:
    """Start `count` processes of `module`, send each the job, and wait for all to end."""
    command = [sys.executable, "-m", module, str(queue.folder)]
    # Arrow's own allocator hands each block's memory back, and then faults it in anew.
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        # Output goes through pipes, so that a worker can also tell of a full disk.
        readers = stack.enter_context(ThreadPoolExecutor(count))
        workers: dict[subprocess.Popen[bytes], Future[bytes]] = {}
        for _ in range(count):
            worker = stack.enter_context(
                subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=environment,
                )
            )
            stack.callback(worker.kill)
            assert worker.stdout is not None
            workers[worker] = readers.submit(worker.stdout.read)
        for worker in workers:
            assert worker.stdin is not None
            worker.stdin.write(json.dumps(job).encode() + b"\n")
            worker.stdin.flush()
        display = stack.enter_context(_Display(queue))
        while workers:
            time.sleep(0.02)
            display.update()
            exited = [worker for worker in workers if worker.poll() is not None]
            for worker in exited:
                _raise_if_failed(worker.returncode, workers.pop(worker).result())


def _raise_if_failed(status: int, output: bytes) -> None:
    text = output.decode(errors="replace")
    if status == REFUSED:
        raise error_from_json(json.loads(text.splitlines()[-1]))
    if status < 0:
        raise ShardwrightError(
            "preparing the data was killed, perhaps for lack of memory. The same command resumes."
        )
    if status:
        raise RuntimeError(f"preparing the data failed:\n{text}")


class _Display(ExitStack):
    """Progress on the first rank's standard error: a bar on a terminal, plain lines elsewhere."""

    def __init__(self, queue: FileTaskQueue) -> None:
        super().__init__()
        self._queue = queue
        self._console = Console(stderr=True, highlight=False)
        self._due = time.monotonic() + _QUIET_SECONDS
        self._bar: Progress | None = None

    def update(self) -> None:
        if time.monotonic() < self._due or not is_first_rank():
            return
        progress = self._queue.progress()
        if progress is None:
            return
        stage, fraction = progress
        title = f"Preparing the data: {stage}"
        if not self._console.is_terminal:
            self._console.print(f"{title}, {fraction:.0%}")
            self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
            return
        if self._bar is None:
            self._bar = self.enter_context(Progress(console=self._console, transient=True))
            self._bar.add_task(title, total=1)
        self._bar.update(self._bar.task_ids[0], description=title, completed=fraction)
