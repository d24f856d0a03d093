"""Finding a run's checkpoints and reading what they say of the run, without torch."""

import json
import re
from pathlib import Path
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.sharding.checkpoint.manifest import read_manifest


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:08d}"


def saved_steps(run: Path) -> dict[int, Path]:
    """The complete checkpoints of a run folder, oldest first."""
    steps = []
    for path in (run / "checkpoints").glob("step_*"):
        if match := re.fullmatch(r"step_(\d+)", path.name):
            steps.append((int(match[1]), path))
    return dict(sorted(steps))


def find_checkpoint(name: str, key: str) -> Path:
    """A checkpoint folder itself, the last of a run folder, or for RUN/best the best.

    `key` is the setting that `name` came from, for the error.
    """
    path = Path(name).expanduser()
    wants_best = path.name == "best" and not path.exists()
    steps = saved_steps(path.parent if wants_best else path)
    if steps:
        last = steps[max(steps)]
        if not wants_best:
            return last
        best_step = run_metadata(last)["position"]["best_step"]
        return steps.get(best_step, last)
    if (path / "checkpoint.json").exists():
        return path
    raise ShardwrightError(f"{key}: there is no checkpoint in '{name}'")


def run_metadata(checkpoint: Path) -> dict[str, Any]:
    """The `TrainState` (under "position"), config and data digest that the trainer saved."""
    text = read_manifest(checkpoint)["state"].get("run")
    if text is None:
        raise ShardwrightError(f"{checkpoint} was not saved by `shardwright train`")
    metadata: dict[str, Any] = json.loads(text)
    return metadata
