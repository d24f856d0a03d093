"""Write a score for each row of input=FILE, in order, from the checkpoint of run_dir."""

import sys
from collections.abc import Sequence

from shardwright.launch.on_ranks import run_on_ranks


def main(argv: Sequence[str]) -> int:
    return run_on_ranks("predict", __doc__, argv, "shardwright.trainer.inference.scoring:predict")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
