"""The trainer, with the part that the variable ABLATED names turned off. Run by torchrun."""

import os
import sys
from typing import Any
from unittest import mock

from shardwright.conf.schema import Config
from shardwright.launch.on_ranks import run_on_ranks
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.kernels.fbgemm import FbgemmKernel, load_failure
from shardwright.sharding.lookup import route
from shardwright.trainer.run import Run


def _turn_off_table_kernels() -> None:
    """FBGEMM's kernels and the portable router take over, as in an install without a compiler."""
    assert load_failure() is None
    mock.patch("shardwright.sharding.kernels.choice.CpuKernel", FbgemmKernel).start()
    mock.patch("shardwright.sharding.lookup.routers.choice.CpuRouter", lambda other: other).start()


def _turn_off_deduplication() -> None:
    """A feature whose table seems to be all here never asks for its distinct ids."""
    routes = route._feature_routes

    def as_if_local(tables: Any) -> list[route.FeatureRoute]:
        return [feature._replace(remote=False) for feature in routes(tables)]

    mock.patch.object(route, "_feature_routes", as_if_local).start()


def _turn_off_overlap() -> None:
    """No batch is prefetched, and each of a lookup's messages is waited for at once."""
    start = Communicator.all_to_all_announced

    def waiting(*arguments: Any) -> Any:
        awaitable = start(*arguments)
        awaitable.wait()
        return awaitable

    mock.patch.object(Communicator, "all_to_all_announced", waiting).start()
    mock.patch("shardwright.trainer.build._prefetch_pays", return_value=False).start()


_SWITCHES = {
    "table kernels": _turn_off_table_kernels,
    "de-duplication": _turn_off_deduplication,
    "overlap": _turn_off_overlap,
}


def train(config: Config, comm: Communicator) -> int:
    _SWITCHES[os.environ["ABLATED"]]()
    return Run(config, comm).train()


if __name__ == "__main__":
    sys.exit(run_on_ranks("train", __doc__, sys.argv[1:], "benchmarks.speed.ablated:train"))
