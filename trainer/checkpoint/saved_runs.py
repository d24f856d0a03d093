"""Finding a run's checkpoints and reading what they say of the run, without torch."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardwright.conf.compose import from_fields
from shardwright.conf.schema import Config
from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.file_io import file_errors
from shardwright.sharding.checkpoint.manifest import (
    check_assets,
    read_manifest,
    refuse_stock_checkpoint,
)


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:08d}"


def saved_steps(run: Path) -> dict[int, Path]:
    """The complete checkpoints of a run folder, oldest first."""
    folder = run / "checkpoints"
    with file_errors(f"cannot read {folder}"):  # glob would take such a folder for an empty one
        paths = list(folder.iterdir()) if folder.is_dir() else []
    steps = []
    for path in paths:
        if match := re.fullmatch(r"step_(\d+)", path.name):
            steps.append((int(match[1]), path))
    return dict(sorted(steps))


def find_checkpoint(name: str, key: str) -> Path:
    """A checkpoint folder itself, the last of a run folder, or for RUN/best the best.

    A run with a validation split stands for its best too. `key` is the setting that `name` came
    from, for the error.
    """
    path = Path(name).expanduser()
    wants_best = path.name == "best" and not path.exists()
    steps = saved_steps(path.parent if wants_best else path)
    if steps:
        last = steps[max(steps)]
        if not (wants_best or _has_validation_split(last)):
            return last
        run = path.parent if wants_best else path
        best_step = run_metadata(last)["position"]["best_step"]
        if best_step is None:  # the run has not been evaluated
            return last
        if best_step not in steps:
            raise ShardwrightError(
                f"{key}: the best checkpoint, {step_folder(run, best_step)}, is missing. "
                f"{key}={path.parent if wants_best else last} takes the last."
            )
        return steps[best_step]
    refuse_stock_checkpoint(path)
    if (path / "checkpoint.json").exists():
        return path
    raise ShardwrightError(f"{key}: there is no checkpoint in '{name}'")


def _has_validation_split(checkpoint: Path) -> bool:
    state = read_manifest(checkpoint)["state"]
    return "run" in state and bool(run_metadata(checkpoint).get("validation_rows"))


def verified_checkpoint(name: str, key: str) -> Path:
    """As `find_checkpoint`, once its manifest and assets have been checked for damage."""
    checkpoint = find_checkpoint(name, key)
    check_assets(checkpoint, read_manifest(checkpoint))
    return checkpoint


def own_assets(run_dir: str | None) -> Path | None:
    """The folder of the assets in the run's newest checkpoint that has them whole, if any."""
    checkpoints = saved_steps(Path(run_dir).expanduser()) if run_dir else {}
    for checkpoint in reversed(checkpoints.values()):
        with suppress(DamagedCheckpointError):
            check_assets(checkpoint, read_manifest(checkpoint))
            return checkpoint / "assets"
    return None


def warm_start_assets(config: Config) -> Path:
    """The folder of the vocabularies that checkpoint.warm_start brings.

    A run that has saved has copies of them, and so outlives the run that it started from.
    """
    try:
        source = str(config.checkpoint.warm_start)
        return verified_checkpoint(source, "checkpoint.warm_start") / "assets"
    except ShardwrightError:
        if assets := own_assets(config.run_dir):
            return assets
        raise


def saved_config(checkpoint: Path) -> Config:
    try:
        return from_fields(run_metadata(checkpoint)["config"])
    except ValidationError:
        raise ShardwrightError(
            f"{checkpoint} has settings that this release does not know: upgrade Shardwright"
        ) from None


def run_metadata(checkpoint: Path) -> dict[str, Any]:
    """The `TrainState` (under "position"), config and data digest that the trainer saved."""
    text = read_manifest(checkpoint)["state"].get("run")
    if text is None:
        raise ShardwrightError(f"{checkpoint} was not saved by `shardwright train`")
    metadata: dict[str, Any] = json.loads(text)
    return metadata
