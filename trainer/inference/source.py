"""What the commands on a saved run read, and so must not overwrite."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from shardwright.conf.data_schema import PATH_KEYS
from shardwright.conf.schema import Config
from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.trainer.checkpoint.saved_runs import (
    best_instead,
    run_metadata,
    saved_steps,
    split_run_name,
    verified_checkpoint,
)
from shardwright.trainer.data.files import find_files
from shardwright.trainer.inference.destination import Destination, StoreDestination
from shardwright.trainer.monitoring.run_folder import RUN_FILES
from shardwright.urls import is_url, join_url


def run_folder(command: Config) -> Path:
    """The run's folder, also where run_dir names one of its checkpoints or RUN/best."""
    if command.run_dir is None:
        raise ShardwrightError("run_dir is needed: add run_dir=FOLDER")
    if is_url(command.run_dir):
        raise ShardwrightError("this command needs the run's own folder in run_dir, not a URL")
    path = Path(command.run_dir).expanduser()
    if path.parent.name == "checkpoints":
        return path.parents[1]
    return path.parent if path.name == "best" and not path.exists() else path


@contextmanager
def source_checkpoint(command: Config, name: str, *, quiet: bool = False) -> Iterator[Path]:
    """The checkpoint that run_dir names, for the command `name`.

    If that is the last and not the best, it says so. If it proves damaged, the error offers others.
    """
    run = None if is_url(command.run_dir) else run_folder(command)
    given = str(command.run_dir)
    try:
        checkpoint = verified_checkpoint(given, "run_dir")
        is_whole_run = not split_run_name(given)[1] and checkpoint != Path(given).expanduser()
        keys = {"input": command.input, "to": command.to}
        keys |= {f"export.{key}": value for key, value in vars(command.export).items()}
        if is_whole_run and not quiet and (note := best_instead(checkpoint, given, name, keys)):
            print(note, file=sys.stderr)
        yield checkpoint
    except DamagedCheckpointError as error:
        steps = list(saved_steps(run).values()) if run else []
        if len(steps) > 1:
            names = ", ".join(path.name for path in steps)
            advice = f"run_dir={run}/checkpoints/NAME takes another of {names}"
        elif run:
            advice = "The run has no other: restore it from a copy"
        else:
            advice = (
                "`shardwright cache --prune` removes this copy, and URL/checkpoints/NAME is another"
            )
        raise DamagedCheckpointError(f"{error}. {advice}.") from None


def destination(command: Config, default: str) -> Destination | StoreDestination:
    """The path or URL in `to`, or else `default` in the run's folder or mirror."""
    mirror = split_run_name(str(command.run_dir))[0] if is_url(command.run_dir) else None
    to = command.to or (mirror and join_url(mirror, default))
    if to and is_url(to):
        return StoreDestination(to, _input_urls(command, mirror))
    path = Path(to).expanduser() if to else run_folder(command) / default
    return Destination(path, _named_files([command.input]) if mirror else _inputs(command))


def _input_urls(command: Config, mirror: str | None) -> list[str]:
    names = [command.input, command.export.since]
    if mirror:
        names += (join_url(mirror, name) for name in (*RUN_FILES, "checkpoints"))
    run = verified_checkpoint(str(command.run_dir), "run_dir") if mirror else run_folder(command)
    return [str(name) for name in (*names, *_data_paths(run)) if is_url(name)]


def _inputs(command: Config) -> Iterator[Path]:
    """The run's own files, its data, and the files that the command names."""
    run = run_folder(command)
    yield from (run / name for name in RUN_FILES)
    if (run / "checkpoint.json").exists():  # a checkpoint that was copied out of its run
        for pattern in ("checkpoint.json", "rank_*", "assets/*"):
            yield from run.glob(pattern)
    yield from (run / "checkpoints").rglob("*")
    named = [command.input, command.planner.plan, command.cluster.hardware, *_data_paths(run)]
    yield from _named_files(named)


def _named_files(names: Iterable[str | None]) -> Iterator[Path]:
    for name in filter(None, names):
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
    return list({section.get(key) for section in sections for key in PATH_KEYS})
