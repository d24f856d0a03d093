"""Builds this rank's batches ahead of their steps, and copies them to its device."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.transfer import pins_memory, upload
from shardwright.trainer.data.sampler import Sampler, part
from shardwright.trainer.randomness import Integers
from shardwright.trainer.tasks.protocol import Part, Task, map_tensors

_JOBS_AHEAD = 2  # a job that reads new blocks from disk takes longer than a step

_Result = TypeVar("_Result")

StepBatches = tuple[list[Any], int]  # this rank's batch for each pass, and all ranks' samples


class Loader:
    """A batch depends on its step alone, so one that is built and never used changes nothing.

    For an accelerator, one thread reads all data, a few jobs ahead and into pinned memory. A CPU
    rank runs each job when it is due, since its cores are busy with the step. Either way, a job's
    error is raised when its batches are asked for.
    """

    def __init__(self, task: Task[Any], comm: Communicator, passes: int, rows_at_once: int) -> None:
        self.rows = 0  # the training rows built so far
        self.seconds = 0.0  # the time that they took
        self._task = task
        self._comm = comm
        self._passes = passes
        self._rows_at_once = rows_at_once
        self._thread = None
        if comm.device.type != "cpu":
            self._thread = ThreadPoolExecutor(1, "loader", _set_up_thread, (comm.device,))
        self._built: dict[int, list[Any]] = {}  # by step, in host memory
        self._upcoming: Iterator[dict[int, list[Any]]] = iter(())
        self._first_upcoming: int | None = None

    def training_batches(self, sampler: Sampler, step: int) -> StepBatches:
        """The batches of `step`, counted from 1, on the device."""
        if step not in self._built:
            if step != self._first_upcoming:
                self._upcoming = self._results(self._training_jobs(sampler, step))
            self._built = {}  # freed before the next are built
            self._first_upcoming = None  # an error ends the iterator
            self._built = next(self._upcoming)
            self._first_upcoming = step + len(self._built)
        return list(map(self._to_device, self._built[step])), sampler.samples(step - 1)

    def evaluation_batches(self, row_sets: Iterable[Integers]) -> Iterator[Any]:
        """A batch on the device for each array of row numbers."""
        jobs = (partial(self._build, [Part(rows)]) for rows in row_sets)
        return (self._to_device(batch) for (batch,) in self._results(jobs))

    def _results(self, jobs: Iterable[Callable[[], _Result]]) -> Iterator[_Result]:
        if self._thread is None:
            yield from (job() for job in jobs)
            return
        pending: deque[Future[_Result]] = deque()
        for job in jobs:
            pending.append(self._thread.submit(job))
            if len(pending) > _JOBS_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _training_jobs(
        self, sampler: Sampler, first_step: int
    ) -> Iterator[Callable[[], dict[int, list[Any]]]]:
        """Small batches are built for several steps at once, since most of their cost is fixed."""
        step_count = max(1, self._rows_at_once * self._comm.size // sampler.batch_size)
        for start in itertools.count(first_step, step_count):
            yield partial(self._build_steps, sampler, range(start, start + step_count))

    def _build_steps(self, sampler: Sampler, steps: range) -> dict[int, list[Any]]:
        started = time.perf_counter()
        parts = []
        for step in steps:
            epoch, local_rows = sampler.batch(step - 1, self._comm.rank, self._comm.size)
            step_rows = partial(_rows_of_all_ranks, sampler, step)
            for index in range(self._passes):
                parts.append(Part(part(local_rows, index, self._passes), epoch, step_rows))
        batches = iter(self._build(parts))
        self.seconds += time.perf_counter() - started
        self.rows += sum(len(each.rows) for each in parts)
        return {step: list(itertools.islice(batches, self._passes)) for step in steps}

    def _build(self, parts: Sequence[Part]) -> list[Any]:
        batches = self._task.batches(parts)
        if pins_memory(self._comm.device):
            return [map_tensors(Tensor.pin_memory, batch) for batch in batches]
        return batches

    def _to_device(self, batch: Any) -> Any:
        if self._comm.device.type == "cpu":
            return batch
        return map_tensors(partial(upload, device=self._comm.device), batch)


def _rows_of_all_ranks(sampler: Sampler, step: int) -> Integers:
    _, rows = sampler.batch(step - 1)
    return rows


def _set_up_thread(device: torch.device) -> None:
    """Both settings are the calling thread's own."""
    torch.accelerator.set_device_index(device.index)  # else pinning makes a context on card 0
    torch.set_num_threads(1)  # else its copies would start a second team of threads
