"""Score the checkpoint of run_dir on input=FILE, or on the rows that the run held out."""

import sys
from collections.abc import Sequence

from shardwright.launch.on_ranks import run_on_ranks


def main(argv: Sequence[str]) -> int:
    return run_on_ranks("evaluate", __doc__, argv, "shardwright.trainer.inference.scoring:evaluate")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
