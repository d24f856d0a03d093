"""Long-lived worker processes, which form a process group of whatever size a test asks for."""

import os
import pickle
import socket
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

from tests.support.forks import CONTEXT

TIMEOUT = 120


def _serve(rank, pipe, prepare):
    import torch
    import torch.distributed as dist

    from shardwright.trainer.runtime.devices import let_threads_finish

    let_threads_finish()
    torch.set_num_threads(1)
    warnings.filterwarnings("error", module="shardwright")
    if prepare:
        prepare()
    joined = None
    while (order := pickle.loads(pipe.recv_bytes())) is not None:
        (size, shared_memory, ranks_per_host), rendezvous, function, args = order
        host = f"host{rank // (ranks_per_host or size)}"
        socket.gethostname = lambda host=host: host
        os.environ["SHARDWRIGHT_SHARED_MEMORY"] = str(int(shared_memory))
        try:
            if joined != rendezvous:
                if dist.is_initialized():
                    dist.destroy_process_group()
                dist.init_process_group(
                    "gloo",
                    init_method=f"file://{rendezvous}",
                    rank=rank,
                    world_size=size,
                    timeout=timedelta(seconds=TIMEOUT),
                )
                joined = rendezvous
            reply = True, function(rank, size, *args)
        except BaseException:
            reply = False, traceback.format_exc()
        pipe.send_bytes(pickle.dumps(reply))


class Pool:
    def __init__(self, prepare=None):
        """Each worker calls `prepare` once, at its start."""
        self._prepare = prepare
        self._workers = []
        self._folder = tempfile.TemporaryDirectory()
        self._group, self._groups = None, 0

    def run(self, size, function, *args, shared_memory=True, ranks_per_host=None):
        """Each rank's result of `function(rank, size, *args)`, on gloo alone or not.

        With `ranks_per_host`, the ranks take themselves to be on several hosts.
        """
        while len(self._workers) < size:
            ours, theirs = CONTEXT.Pipe()
            arguments = len(self._workers), theirs, self._prepare
            process = CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        group = size, shared_memory, ranks_per_host
        if group != self._group:
            self._group, self._groups = group, self._groups + 1
        rendezvous = f"{self._folder.name}/{self._groups}"
        order = pickle.dumps((group, rendezvous, function, args))
        pipes = [pipe for _, pipe in self._workers[:size]]
        for pipe in pipes:
            pipe.send_bytes(order)
        try:
            return self._collect(pipes)
        except BaseException:
            self.close()  # the other ranks may be stuck in a collective
            raise

    def _collect(self, pipes):
        results, deadline = {}, time.monotonic() + TIMEOUT
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                ok, results[pipe] = pickle.loads(pipe.recv_bytes())
                assert ok, f"on rank {pipes.index(pipe)}:\n{results[pipe]}"
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers, self._group = [], None
