"""Write the model of run_dir as files that need no Shardwright, into to=FOLDER."""

from collections.abc import Sequence

from shardwright.conf.schema import Config
from shardwright.launch.multirun import run_or_sweep


def main(argv: Sequence[str]) -> int:
    return run_or_sweep("export", __doc__, argv, _export)


def _export(config: Config) -> int:
    from shardwright.trainer.inference.export import export

    print(f"The model is in {export(config)}")
    return 0
