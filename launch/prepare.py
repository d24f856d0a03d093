"""Turn raw files into the form that training reads. Under torchrun, the ranks share the work."""

import sys
from collections.abc import Sequence

from shardwright.conf.data_schema import ClickFiles, FileData
from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.launch.multirun import run_or_sweep
from shardwright.launch.on_ranks import run_on_ranks, under_torchrun
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.data.click import summary
from shardwright.trainer.runtime.first_rank import is_first_rank


def main(argv: Sequence[str]) -> int:
    if under_torchrun():
        return run_on_ranks("prepare", __doc__, argv, "shardwright.launch.prepare:prepare")
    return run_or_sweep("prepare", __doc__, argv, prepare)


def prepare(config: Config, comm: object = None) -> int:
    """Ranks share the work through the cache, and need no collective."""
    if not isinstance(config.data, FileData) or config.planner.tables:
        raise ShardwrightError("there are no files to prepare: give data=table and data.path")
    has_summary = isinstance(config.data, ClickFiles)
    folder = load_task_spec(config, quiet=has_summary).assets[0].parent
    if has_summary:
        summary.show(folder, in_full=True)
    if is_first_rank():
        print(f"The prepared data is in {folder}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
