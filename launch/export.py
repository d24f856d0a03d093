"""Write the model of run_dir as files that need no Shardwright, into to=FOLDER."""

from collections.abc import Sequence

from shardwright.launch.arguments import read_config


def main(argv: Sequence[str]) -> int:
    if config := read_config("export", __doc__, argv):
        from shardwright.trainer.inference.export import export

        print(f"The model is in {export(config)}")
    return 0
