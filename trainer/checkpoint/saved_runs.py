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
    found = (
        re.fullmatch(r"step_(\d+)", path.name) for path in (run / "checkpoints").glob("step_*")
    )
    return dict(sorted((int(match[1]), run / "checkpoints" / match[0]) for match in found if match))


def find_checkpoint(name: str, key: str) -> Path:
    """A checkpoint folder itself, the last of a run folder, or for RUN/best the best."""
    path = Path(name).expanduser()
    best = path.name == "best" and not path.exists()
    if steps := saved_steps(path.parent if best else path):
        last = steps[max(steps)]
        return steps.get(run_metadata(last)["position"]["best_step"], last) if best else last
    if (path / "checkpoint.json").exists():
        return path
    raise ShardwrightError(f"{key}: there is no checkpoint in '{name}'")


def run_metadata(checkpoint: Path) -> dict[str, Any]:
    """The position, config and data digest that the trainer saved."""
    outline = read_manifest(checkpoint)["state"].get("run")
    if outline is None:
        raise ShardwrightError(f"{checkpoint} was not saved by `shardwright train`")
    facts: dict[str, Any] = json.loads(outline)
    return facts
