"""Write the k best unseen items for each user of run_dir's log, or for those of input=FILE."""

import sys
from collections.abc import Sequence

from shardwright.launch.on_ranks import run_on_ranks


def main(argv: Sequence[str]) -> int:
    work = "shardwright.trainer.inference.recommending:recommend"
    return run_on_ranks("recommend", __doc__, argv, work)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
