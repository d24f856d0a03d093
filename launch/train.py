"""Train a model. Run it under torchrun, or set cluster.world_size to have torchrun started."""

import sys
from collections.abc import Sequence

from shardwright.launch.on_ranks import run_on_ranks
from shardwright.launch.restart import restart_with_compact_heap


def main(argv: Sequence[str]) -> int:
    return run_on_ranks("train", __doc__, argv, "shardwright.trainer.run:train")


if __name__ == "__main__":
    restart_with_compact_heap()
    sys.exit(main(sys.argv[1:]))
