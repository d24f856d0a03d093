"""Where trials run: in turn on the job's own ranks, or side by side in processes of their own."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace
from typing import Protocol

import torch

from shardwright.conf.schema import ClusterConfig
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.runtime import devices
from shardwright.trainer.runtime.process import forget_peak_rss, keep_freed_memory
from shardwright.trainer.tuning.journal import Trial
from shardwright.trainer.tuning.trial import Deadlines, Setup, run_trial


class Workers(Protocol):
    count: int  # of trials at once

    def start(self, number: int, history: Sequence[Trial], deadlines: Deadlines) -> Future[Trial]:
        """Run a trial, or have it run."""

    def close(self) -> None:
        """End the trials that still run, and give their memory back."""


class InTurn:
    """Each trial takes all ranks. Every method is collective."""

    count = 1

    def __init__(self, setup: Setup, comm: Communicator, interrupted: Callable[[], bool]) -> None:
        self._setup = setup
        self._comm = comm
        self._interrupted = interrupted

    def start(self, number: int, history: Sequence[Trial], deadlines: Deadlines) -> Future[Trial]:
        trial = run_trial(self._setup, number, history, deadlines, self._comm, self._interrupted)
        future: Future[Trial] = Future()
        future.set_result(trial)
        return future

    def close(self) -> None:
        """The final run reports its peak memory, in which the trials' has no part."""
        forget_peak_rss()
        if self._comm.device.type != "cpu":
            torch.accelerator.empty_cache()
            torch.accelerator.reset_peak_memory_stats()


class SideBySide:
    """Each trial takes one process, with a share of this one's threads."""

    def __init__(self, setup: Setup, cluster: ClusterConfig, count: int) -> None:
        self.count = count
        self._setup = setup
        cluster = replace(cluster, threads_per_rank=torch.get_num_threads() // count)
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(count, context, _set_up_worker, (cluster, count))

    def start(self, number: int, history: Sequence[Trial], deadlines: Deadlines) -> Future[Trial]:
        return self._pool.submit(_run_alone, self._setup, number, history, deadlines)

    def close(self) -> None:
        for process in multiprocessing.active_children():
            process.kill()
        self._pool.shutdown(cancel_futures=True)


def _set_up_worker(cluster: ClusterConfig, count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the search to answer
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ["LOCAL_WORLD_SIZE"] = str(count)  # so that preparing data takes a share of the cores
    os.environ["RANK"] = "1"  # only rank 0 shows that progress, and several bars would clash
    devices.join(cluster, None)
    keep_freed_memory()
    gc.freeze()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_alone(setup: Setup, number: int, history: Sequence[Trial], deadlines: Deadlines) -> Trial:
    return run_trial(setup, number, history, deadlines, Communicator(torch.device("cpu")))
