"""Search for settings on a validation split, and then train the winner in run_dir."""

import importlib.util
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError, missing_extra
from shardwright.launch.arguments import Arguments
from shardwright.launch.on_ranks import run_on_ranks
from shardwright.launch.restart import restart_with_compact_heap

if TYPE_CHECKING:
    from shardwright.sharding.comm.communicator import Communicator


def main(argv: Sequence[str]) -> int:
    def work(config: Config, comm: "Communicator") -> int:
        if importlib.util.find_spec("optuna") is None:
            raise ShardwrightError(missing_extra("`tune`", "Optuna", "tune"))
        from shardwright.trainer.tuning.tune import tune

        arguments = Arguments("tune", __doc__, argv)
        return tune(config, comm, arguments.overrides, arguments.own, arguments.yaml_flags)

    return run_on_ranks("tune", __doc__, argv, work)


if __name__ == "__main__":
    restart_with_compact_heap()
    sys.exit(main(sys.argv[1:]))
