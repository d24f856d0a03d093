"""checkpoint.mirror: uploads a run's checkpoints while it trains, and brings them back.

The first of the ranks that see the same run_dir is their leader, and it alone talks to the store.
With one leader, a checkpoint is whole on disk before it is uploaded. With several, each has only
its ranks' files, in `step_N.part`, and the checkpoint is whole in the mirror alone.
"""

import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Literal

from shardwright.conf.schema import Config
from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.file_io import file_errors
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.checkpoint import resume_checks
from shardwright.trainer.checkpoint.saved_runs import saved_steps, step_folder
from shardwright.trainer.checkpoint.stored_run import StoredRun
from shardwright.trainer.monitoring.run_folder import RUN_FILES
from shardwright.trainer.tasks.spec import TaskSpec

_KEY = "checkpoint.mirror"
_PART = ".part"
_POLL_SECONDS = 0.02
_LOG = "metrics.jsonl"

Kept = Callable[[list[int]], Collection[int]]  # chooses, of all steps, those that are to stay


def keep_all(steps: list[int]) -> Collection[int]:
    return steps


class Mirror:
    """Every method but `busy` is collective.

    It is idle, or the leaders are uploading files, or rank 0 is publishing them and removing old
    ones. Threads do both, and `advance` goes from each state to the next. Training never waits for
    it: a checkpoint that is saved meanwhile is uploaded next, unless newer ones have replaced it.
    """

    def __init__(self, url: str, run_dir: Path, comm: Communicator) -> None:
        self._run_dir = run_dir
        self._comm = comm
        self._state: Literal["idle", "uploading", "publishing"] = "idle"
        self._work: Future[None] | None = None
        self._uploads: list[int] = []
        self._kept: Kept = keep_all
        self._next_kept: Kept | None = None  # of a `start` that came during an upload
        self._downloaded: list[Path] = []
        self._downloaded_log = run_dir / f".mirror_{_LOG}"
        self._failure: ShardwrightError | None = None  # of the last upload
        self.leaders = _find_leaders(run_dir / "checkpoints", comm)
        self.leads = comm.rank in self.leaders
        published = []
        with comm.raising_on_all_ranks():
            if self.leads:
                if Path(url).expanduser().resolve() == run_dir.resolve():
                    raise ShardwrightError(f"{_KEY} must be another place than run_dir")
                self._stored = StoredRun(url, _KEY)
                self._remove_parts()
            if comm.rank == 0:
                with tempfile.NamedTemporaryFile() as empty:  # to be refused now, if at all
                    self._stored.store.upload(Path(empty.name), ".writable")
                published = self._stored.published()
        self.published: list[int] = comm.all_gather_json(published)[0]

    @property
    def shares_no_folder(self) -> bool:
        """Whether some ranks see another run_dir than rank 0, as on hosts with their own disks."""
        return len(self.leaders) > 1

    @property
    def busy(self) -> bool:
        return self._work is not None and not self._work.done()

    @property
    def uploading_steps(self) -> Collection[int]:
        """The steps whose folders must stay for now. Not collective."""
        return () if self._state == "idle" else self._uploads

    def folder_for(self, step: int) -> Path:
        """Where this rank is to save."""
        folder = step_folder(self._run_dir, step)
        return folder.with_suffix(_PART) if self.shares_no_folder else folder

    def check_same_run(self, config: Config, spec: TaskSpec) -> None:
        """Another run's checkpoints must be neither resumed nor replaced."""
        with self._comm.raising_on_all_ranks():
            if self._comm.rank or not self.published:
                return
            url = self._stored.store.url
            with tempfile.TemporaryDirectory() as folder:
                self._stored.download_manifest(self.published[-1], Path(folder))
                try:
                    changes = resume_checks.changes_since(Path(folder), config, spec)
                except DamagedCheckpointError:  # a resume deals with that
                    return
            if changes:
                raise ShardwrightError(
                    f"{_KEY}: {url} holds another run: {changes}. Undo that, or give a new run a "
                    f"mirror of its own. checkpoint.continue_from={url} goes on from this one."
                )

    def restore(self) -> None:
        """Bring back the newest checkpoint, and the run's log, where they are lacking."""
        newest_here = self._comm.all_gather_json(max(saved_steps(self._run_dir), default=-1))[0]
        if not self.published or (self.published[-1] <= newest_here and not self.shares_no_folder):
            return
        self.download(self.published[-1])
        with self._comm.raising_on_all_ranks():
            store = self._stored.store if self._comm.rank == 0 else None
            if store and self.published[-1] > newest_here and store.file(_LOG):
                store.download(_LOG, self._downloaded_log)

    def keep_downloads(self) -> None:
        """The run has been accepted, so the mirror's log is its own. Not collective."""
        if self._comm.rank == 0 and self._downloaded_log.exists():
            self._downloaded_log.replace(self._run_dir / _LOG)
        self._downloaded = []

    def download(self, step: int, *, to_all: bool = True) -> None:
        """Bring a published checkpoint into each leader's run_dir that lacks it, or rank 0's."""
        folder = step_folder(self._run_dir, step)
        wanted = self.leads if to_all else self._comm.rank == 0
        if wanted and step in self.published and not folder.exists():
            self._downloaded.append(folder)
            self._begin(partial(self._stored.download, step, folder))
        self._wait_for_threads()
        self._end_work()

    def discard_downloads(self) -> None:
        """For a run that has been refused. Not collective."""
        for folder in self._downloaded:
            shutil.rmtree(folder, ignore_errors=True)
        if self._comm.rank == 0:
            self._downloaded_log.unlink(missing_ok=True)

    def withdraw(self, step: int) -> None:
        """For a checkpoint that is damaged, and whose step will be taken again."""
        if step in self.published:
            self.published.remove(step)
            with self._comm.raising_on_all_ranks():
                if self._comm.rank == 0:
                    self._stored.withdraw(step)

    def start(self, kept: Kept) -> None:
        """Upload what the mirror lacks: now, or once the present upload has ended."""
        local = self._comm.all_gather_json(list(self._local_folders()))[0]
        staying = kept(sorted({*self.published, *local}))
        self._remove_parts(but={*staying, *self.uploading_steps})
        if self._state != "idle":
            self._next_kept = kept
            return
        self._uploads = [step for step in local if step in staying and step not in self.published]
        if not self._uploads:
            self._failure = None
            return
        self._kept = kept
        self._state = "uploading"
        if self.leads:
            self._begin(self._upload)

    def advance(self) -> None:
        """For when no rank is `busy`. A failure is a warning: the next `start` tries again."""
        if self._state != "idle":
            self._go_to_next_state()
        if self._state == "idle" and (kept := self._next_kept):
            self._next_kept = None
            self.start(kept)

    def _go_to_next_state(self) -> None:
        try:
            self._end_work()
        except ShardwrightError as error:
            self._failure = error
            self._state = "idle"
            if self._comm.rank == 0:
                print(f"warning: {error}", file=sys.stderr)
            return
        all_steps = sorted({*self.published, *self._uploads})
        kept = sorted(self._kept(all_steps))
        if self._state == "uploading":
            self._state = "publishing"
            if self._comm.rank == 0:
                self._begin(partial(self._publish, kept))
        else:
            self._state = "idle"
            self._failure = None
            self.published = kept
            if self.shares_no_folder and self.leads:
                self._remove_parts(but=self._parts().keys() - set(all_steps))
                for folder in saved_steps(self._run_dir).values():  # they would pass for the last
                    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.removed")))

    def wait(self) -> None:
        while self._state != "idle":
            self._wait_for_threads()
            self.advance()

    def raise_if_behind(self) -> None:
        if self._failure:
            state = "is lost" if self.shares_no_folder else f"is in {self._run_dir}"
            raise ShardwrightError(
                f"{self._failure} The last checkpoint {state}. The same command, with the same "
                "run_dir, goes on from here."
            )

    def upload_summary(self) -> None:
        with self._comm.raising_on_all_ranks():
            if self._comm.rank == 0:
                self._upload_run_files()

    def _local_folders(self) -> dict[int, Path]:
        return dict(sorted((self._parts() | saved_steps(self._run_dir)).items()))

    def _parts(self) -> dict[int, Path]:
        parts = (self._run_dir / "checkpoints").glob(f"step_*{_PART}")
        return {int(part.stem.removeprefix("step_")): part for part in parts}

    def _remove_parts(self, but: Collection[int] = ()) -> None:
        if not self.leads:
            return
        for step, folder in self._parts().items():
            if step not in but:
                shutil.rmtree(folder, ignore_errors=True)

    def _upload(self) -> None:
        for step, folder in self._local_folders().items():
            if step in self._uploads:
                self._stored.upload_files(step, folder)

    def _publish(self, kept: list[int]) -> None:
        self._upload_run_files()
        folders = self._local_folders()
        for step in self._uploads:
            self._stored.publish(step, folders[step])
        self._stored.remove_all_but(kept)

    def _upload_run_files(self) -> None:
        for name in RUN_FILES:
            if (self._run_dir / name).is_file():
                self._stored.store.upload(self._run_dir / name, name)

    def _begin(self, work: Callable[[], None]) -> None:
        """In a daemon thread: a job that fails must not wait for the store before it exits."""
        future: Future[None] = Future()

        def run() -> None:
            try:
                with file_errors(f"{_KEY}: cannot use {self._run_dir}"):
                    work()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        self._work = future
        threading.Thread(target=run, name="mirror", daemon=True).start()

    def _wait_for_threads(self) -> None:
        """It polls, since a transfer may take longer than a collective may wait."""
        while self._comm.on_any_rank([self.busy])[0]:
            time.sleep(_POLL_SECONDS)

    def _end_work(self) -> None:
        work, self._work = self._work, None
        with self._comm.raising_on_all_ranks():
            if work:
                work.result()


def _find_leaders(folder: Path, comm: Communicator) -> list[int]:
    """Each rank leaves a file in `folder`, and is led by the first whose file it sees."""
    token = comm.broadcast_text(os.urandom(8).hex())
    marks = [folder / f".step_{token}_{rank}" for rank in range(comm.size)]
    with comm.raising_on_all_ranks(), file_errors(f"run_dir: cannot write {folder}"):
        marks[comm.rank].mkdir(parents=True)
    leader = next(rank for rank, mark in enumerate(marks) if mark.exists())
    leaders = comm.all_gather_json(leader)
    marks[comm.rank].rmdir()
    return sorted(set(leaders))
