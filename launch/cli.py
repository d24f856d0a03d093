"""The `shardwright` command."""

import importlib
import io
import sys
from importlib import metadata

from shardwright.errors import ShardwrightError, suggest
from shardwright.launch import failure
from shardwright.launch.restart import restart_with_compact_heap

COMMANDS = {
    "train": "train a model, on cluster.world_size ranks of this host",
    "tune": "search for settings on a validation split, and train the winner",
    "plan": "say what each rank will hold, without starting any",
    "prepare": "turn raw files into the form that training reads, and describe them",
    "calibrate": "measure this cluster's speeds for the planner",
    "evaluate": "score a run's checkpoint on labelled rows",
    "predict": "write a score for each row of a file",
    "recommend": "write each user's best items",
    "export": "write a run's model as files that need no Shardwright",
    "report": "write one HTML page on a run",
    "cache": "list the prepared data, or prune it",
    "doctor": "check the installation",
}


def main() -> int:
    command, *argv = sys.argv[1:] or ["--help"]
    if command in ("train", "tune", "calibrate"):
        restart_with_compact_heap()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a locale may lack the bars, or a table's name
    try:
        status = _run(command, argv)
        sys.stdout.flush()  # a full disk shows only now
        return status
    except BrokenPipeError:  # as under `| head`
        failure.drop_output()
        return 1
    except (ShardwrightError, OSError, KeyboardInterrupt) as error:
        failure.report(error)
        return 1


def _run(command: str, argv: list[str]) -> int:
    if command in ("-h", "--help"):
        print("usage: shardwright COMMAND [key=value ...] [--help]\n")
        print("\n".join(f"  {name:<11}{purpose}" for name, purpose in COMMANDS.items()))
        return 0
    if command == "--version":
        print(metadata.version("shardwright"))
        return 0
    if command not in COMMANDS:
        raise ShardwrightError(f"unknown command '{command}'. {suggest(command, COMMANDS)}")
    return int(importlib.import_module(f"shardwright.launch.{command}").main(argv))


if __name__ == "__main__":  # for a checkout that is not installed
    sys.exit(main())
