"""Train a model. Run it under torchrun, or set cluster.world_size to have torchrun started."""

import os
import sys
from collections.abc import Sequence

from shardwright.launch import failure
from shardwright.launch.arguments import read_config


def main(argv: Sequence[str]) -> int:
    launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
    store = None
    os.environ.setdefault(
        "TORCH_CPP_LOG_LEVEL", "ERROR"
    )  # else a lost rank costs a C++ stack trace
    try:
        if launched:
            from shardwright.trainer.devices import open_store

            store = open_store()
        config = read_config("train", __doc__, argv, quiet=launched and os.environ["RANK"] != "0")
        if config is None:
            return 0
        if not launched and (config.cluster.world_size or 1) > 1:
            from shardwright.launch.torchrun import start_ranks

            return start_ranks("shardwright.launch.train", config.cluster.world_size or 1, argv)

        # Imported late, since torch takes seconds and --help or a mistyped key should not.
        from shardwright.trainer import devices
        from shardwright.trainer.run import run

        run(config, devices.join(config.cluster, store))
        devices.leave()
    except (Exception, KeyboardInterrupt) as error:
        failure.report(error, store)
        if launched:  # an orderly exit would wait for collectives that cannot finish
            sys.stdout.flush()
            os._exit(1)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
