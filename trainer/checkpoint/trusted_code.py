"""A stored run names classes, and may come from anyone. Only the user's command can vouch for one.

That holds for a `_target_` among a class's own keys too, which the class may instantiate.
"""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from shardwright.conf.keys import flat_fields
from shardwright.conf.schema import Config
from shardwright.conf.stored import to_fields
from shardwright.conf.targets import SECTIONS, TARGET, is_custom
from shardwright.errors import ShardwrightError
from shardwright.trainer.checkpoint.saved_runs import (
    find_checkpoint,
    run_metadata,
    saved_config,
    saved_steps,
)


def trusted_config(checkpoint: Path, command: Config) -> Config:
    """The checkpoint's config, if `command` names the same classes and contradicts no key."""
    saved = saved_config(checkpoint)
    fields = to_fields(saved)
    _require_targets(fields, command, checkpoint)
    stored = flat_fields(fields)
    for section, given in _own_sections(to_fields(command), SECTIONS).items():
        for key, value in flat_fields(given, f"{section}.").items():
            if key != "model.name" and stored.get(key) != value:
                has = (
                    f"has {key}={_hydra_text(stored[key])}" if stored.get(key) else f"has no {key}"
                )
                raise ShardwrightError(
                    f"{key}={_hydra_text(value)}: this comes from the run, which {has}. "
                    "Leave it out."
                )
    return saved


def check_run_folder(run: Path, command: Config) -> None:
    """For a command that needs no checkpoint. A config.yaml that cannot be read names nothing."""
    fields = None
    with suppress(OSError, yaml.YAMLError, ValueError):
        fields = yaml.safe_load((run / "config.yaml").read_bytes())
    if isinstance(fields, dict):
        _require_targets(fields, command, run)


def check_sources(command: Config) -> None:
    """The run that `command` would resume, or else the one that its weights start from."""
    steps = saved_steps(Path(command.run_dir).expanduser()) if command.run_dir else {}
    sections: Sequence[str] = SECTIONS
    try:
        if steps:
            checkpoint = steps[max(steps)]
        elif command.checkpoint.source:
            checkpoint = find_checkpoint(*command.checkpoint.source)
            sections = ["model"]  # the weights may be trained further with another loss
        else:
            return
        fields = run_metadata(checkpoint)["config"]
    except ShardwrightError:  # loading the checkpoint deals with that, and imports nothing
        return
    _require_targets(fields, command, checkpoint, sections)


def _require_targets(
    fields: dict[str, Any], command: Config, source: Path, sections: Sequence[str] = SECTIONS
) -> None:
    given = dict(_targets(_own_sections(to_fields(command), sections)))
    stored = dict(_targets(_own_sections(fields, sections)))
    if any(given.get(key) != value for key, value in stored.items()):
        overrides = (shlex.quote(f"{key}={_hydra_text(value)}") for key, value in stored.items())
        raise ShardwrightError(
            f"{source} needs code that a stored run is not allowed to import by itself. If you "
            f"trust it, give it in the command: {' '.join(overrides)}"
        )


def _own_sections(fields: dict[str, Any], sections: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Those of a config's `sections` that name a class which is not built in."""
    present = {name: fields[name] for name in sections if isinstance(fields.get(name), dict)}
    return {name: section for name, section in present.items() if is_custom(section)}


def _targets(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key that names code, with its value. An override sets a list as a whole."""
    for name, value in fields.items():
        if name == TARGET or (isinstance(value, list) and TARGET in json.dumps(value, default=str)):
            yield f"{prefix}{name}", value
        elif isinstance(value, dict):
            yield from _targets(value, f"{prefix}{name}.")


def _hydra_text(value: Any) -> str:
    """A value as an override spells it."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_hydra_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_hydra_text, value)) + "]"
    if isinstance(value, str) and all(part.isidentifier() for part in value.split(".")):
        return value
    return json.dumps(value, default=str)
