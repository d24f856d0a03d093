"""Starts torchrun on this host, without its warnings and tracebacks."""

import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

from shardwright.errors import ShardwrightError
from shardwright.trainer.runtime.signals import STOPPED_STATUSES

_AT_ONCE_SECONDS = 5  # torchrun waits 30 before it kills the ranks that are left


def start_ranks(module: str, count: int, argv: Sequence[str]) -> int:
    """Run `python -m module` on `count` ranks, and return the exit status."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # each rank then takes its share of the cores
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "120")  # to save after a signal
    logging.disable(logging.CRITICAL)
    try:
        # Loopback, so that it also works on a laptop whose own name does not resolve.
        rendezvous = [
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
        ]
        run.run(run.parse_args([*rendezvous, f"--nproc-per-node={count}", "-m", module, *argv]))
    except ChildFailedError as error:
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        for stopped in STOPPED_STATUSES:
            if stopped in codes.values():
                return stopped
        if 1 not in codes.values():  # no rank has said why
            rank, first_failure = error.get_first_failure()
            raise ShardwrightError(_describe_end(rank, first_failure.exitcode)) from None
        for rank in _killed_first(error.failures):  # the others know only that it has gone
            print(f"The cause: {_describe_end(rank, -signal.SIGKILL)}.", file=sys.stderr)
        return 1
    except SignalException as error:
        return 128 + error.sigval
    return 0


def _killed_first(failures: Mapping[int, ProcessFailure]) -> list[int]:
    """The ranks that SIGKILL ended, but for those that torchrun killed after another's failure."""
    first = min(failure.timestamp for failure in failures.values())
    return [
        rank
        for rank, failure in failures.items()
        if failure.exitcode == -signal.SIGKILL and failure.timestamp - first < _AT_ONCE_SECONDS
    ]


def _describe_end(rank: int, code: int) -> str:
    how = f"by {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    return f"rank {rank} was ended {how}{hint}"
