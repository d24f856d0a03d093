"""Train a model. Run it under torchrun, or set cluster.world_size to have torchrun started."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardwright.conf.schema import Config
from shardwright.launch.on_ranks import run_on_ranks

if TYPE_CHECKING:
    from shardwright.sharding.ranks import Ranks


def main(argv: Sequence[str]) -> int:
    return run_on_ranks("train", __doc__, argv, _train)


def _train(config: Config, ranks: "Ranks") -> None:
    from shardwright.trainer.run import run

    run(config, ranks)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
