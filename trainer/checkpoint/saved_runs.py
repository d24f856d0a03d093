"""Finding a run's checkpoints and reading what they say of the run, without torch."""

import json
import re
import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardwright.conf.overrides import hydra_string
from shardwright.conf.schema import Config
from shardwright.conf.stored import from_fields
from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.file_io import file_errors
from shardwright.sharding.checkpoint.manifest import (
    NAME,
    check_assets,
    file_digest,
    read_manifest,
    refuse_stock_checkpoint,
)
from shardwright.trainer.checkpoint.stored_run import StoredRun, step_name
from shardwright.trainer.remote.downloads import download_folder
from shardwright.urls import is_url, join_url, split_options


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / step_name(step)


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
    from, for the error. A mirror's checkpoint is downloaded into the cache.
    """
    if is_url(name):
        return _download_checkpoint(name, key)
    path = Path(name).expanduser()
    wants_best = path.name == "best" and not path.exists()
    run = path.parent if wants_best else path
    steps = saved_steps(run)
    if steps:
        last = steps[max(steps)]
        if not (wants_best or _has_validation_split(last)):
            return last
        best_step = run_metadata(last)["position"]["best_step"]
        if best_step is None:  # the run has not been evaluated
            return last
        if best_step not in steps:
            raise ShardwrightError(
                f"{key}: the best checkpoint, {step_folder(run, best_step)}, is missing. "
                f"{key}={run if wants_best else last} takes the last."
            )
        return steps[best_step]
    refuse_stock_checkpoint(path)
    if (path / NAME).exists():
        return path
    raise ShardwrightError(f"{key}: there is no checkpoint in '{name}'")


def split_run_name(name: str) -> tuple[str, str]:
    """The run's folder or URL, and the rest of a name that ends in /best or in a checkpoint."""
    place, options = split_options(name) if is_url(name) else (name, "")
    parts = re.fullmatch(r"(?s)(.*?)(/best|/checkpoints/step_\d+)?/*", place)
    assert parts is not None
    return parts[1] + options, parts[2] or ""


def _download_checkpoint(url: str, key: str) -> Path:
    """It is chosen in a folder that has the manifests alone."""
    run, choice = split_run_name(url)
    stored = StoredRun(run, key)
    steps = {step_name(step): step for step in stored.published()}
    if not steps or (choice not in ("", "/best") and Path(choice).name not in steps):
        raise ShardwrightError(f"{key}: there is no checkpoint in '{url}'")
    with download_folder(run, None) as folder:
        manifests = folder / "manifests"
        shutil.rmtree(manifests, ignore_errors=True)
        for step in steps.values():
            stored.download_manifest(step, step_folder(manifests, step))
        chosen = find_checkpoint(f"{manifests}{choice}", key)
        copy = folder / file_digest(chosen / NAME) / chosen.name
        if not copy.exists():
            stored.download(steps[chosen.name], copy)
    return copy


def best_instead(
    checkpoint: Path, run: str, command: str, keys: Mapping[str, str | None]
) -> str | None:
    """If the run's last `checkpoint` is not its best: that, and the command for the best."""
    position = run_metadata(checkpoint)["position"]
    if position["best_step"] in (None, position["step"]):
        return None
    return describe_best(position["step"], position["best_step"], run, command, keys)


def describe_best(
    step: int, best_step: int, run: str, command: str, keys: Mapping[str, str | None]
) -> str:
    """The command repeats those of `keys` that have a value."""
    words = ["shardwright", command]
    for key, value in {"run_dir": join_url(run, "best"), **keys}.items():
        if value:
            is_plain = re.fullmatch(r"[\w./:-]+", value)
            words.append(f"{key}={value if is_plain else hydra_string(value)}")
    return (
        f"The last checkpoint is of step {step:,}, but step {best_step:,} scored best. For that "
        f"one: {shlex.join(words)}"
    )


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
