"""What the commands on a saved run read, and so must not overwrite."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from shardwright.conf.schema import Config
from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.trainer.checkpoint.saved_runs import (
    run_metadata,
    saved_steps,
    verified_checkpoint,
)
from shardwright.trainer.data.files import find_files
from shardwright.trainer.inference.destination import Destination
from shardwright.trainer.monitoring.run_folder import RUN_FILES

_PATH_KEYS = ("path", "eval_path", "user_path", "item_path")


def run_folder(command: Config) -> Path:
    """The run's folder, also where run_dir names one of its checkpoints or RUN/best."""
    if command.run_dir is None:
        raise ShardwrightError("run_dir is needed: add run_dir=FOLDER")
    path = Path(command.run_dir).expanduser()
    if path.parent.name == "checkpoints":
        return path.parents[1]
    return path.parent if path.name == "best" and not path.exists() else path


@contextmanager
def source_checkpoint(command: Config) -> Iterator[Path]:
    """The checkpoint that run_dir names. If it proves damaged, the error offers the others."""
    run = run_folder(command)
    try:
        yield verified_checkpoint(str(command.run_dir), "run_dir")
    except DamagedCheckpointError as error:
        steps = saved_steps(run).values()
        if len(steps) > 1:
            names = ", ".join(path.name for path in steps)
            advice = f"run_dir={run}/checkpoints/NAME takes another of {names}"
        else:
            advice = "The run has no other: restore it from a copy"
        raise DamagedCheckpointError(f"{error}. {advice}.") from None


def destination(command: Config, default: str) -> Destination:
    """The path in `to`, or else `default` in the run's folder."""
    path = Path(command.to).expanduser() if command.to else run_folder(command) / default
    return Destination(path, _inputs(command))


def _inputs(command: Config) -> Iterator[Path]:
    """The run's own files, its data, and the files that the command names."""
    run = run_folder(command)
    yield from (run / name for name in RUN_FILES)
    if (run / "checkpoint.json").exists():  # a checkpoint that was copied out of its run
        for pattern in ("checkpoint.json", "rank_*", "assets/*"):
            yield from run.glob(pattern)
    yield from (run / "checkpoints").rglob("*")
    named = [command.input, command.planner.plan, command.cluster.hardware, *_data_paths(run)]
    for name in filter(None, named):
        with suppress(ShardwrightError):  # what is not there cannot be overwritten
            yield from find_files(name, "input")


def _data_paths(run: Path) -> list[str | None]:
    """The data's paths, from each of the run's stored configs that can be read."""
    sections = []
    for checkpoint in (run, *saved_steps(run).values()):
        with suppress(ShardwrightError):
            sections.append(run_metadata(checkpoint)["config"]["data"])
    if not sections:
        with suppress(OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
            sections.append(dict(yaml.safe_load((run / "config.yaml").read_bytes())["data"]))
    return list({section.get(key) for section in sections for key in _PATH_KEYS})
