"""`_target_`: the key that names a class, for a model or a task. Nothing here imports one."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import yaml

from shardwright.errors import ShardwrightError

TARGET = "_target_"
SECTIONS = ("model", "task")  # of the config, that have a target
CUSTOM = "custom"  # the name of a user's own model


@dataclass(frozen=True)
class Target:
    """A class by its dotted path, and the keyword arguments of its constructor."""

    path: str
    keys: dict[str, Any]


@functools.cache
def built_in_targets() -> dict[str, str]:
    """The class of each built-in model, by the model's name. A stored config holds only names."""
    targets = {}
    for file in resources.files("shardwright.conf").joinpath("model").iterdir():
        document = yaml.safe_load(file.read_text())
        fields = document.get("model", document)
        if TARGET in fields and fields["name"] != CUSTOM:
            targets[fields["name"]] = fields[TARGET]
    return targets


def is_custom(fields: Mapping[str, Any]) -> bool:
    """Whether these fields of `model` or `task` name a class other than a built-in model's own."""
    built_in = built_in_targets().get(str(fields.get("name")))
    return bool(fields.get(TARGET, built_in) != built_in)


def target_of(fields: Mapping[str, Any], section: str) -> Target:
    """From the fields of `model` or `task` as they are in YAML."""
    path = fields.get(TARGET)
    if not isinstance(path, str) or not re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", path):
        raise ShardwrightError(
            f"{section}.{TARGET}={path} is not valid: it must be a module and a class in it, as "
            "in ranker.Ranker for the file ranker.py"
        )
    return Target(path, {key: value for key, value in fields.items() if key != TARGET})


def read_model(fields: Any) -> Any:
    """From `model` as it is in YAML to the fields of its dataclass."""
    if not isinstance(fields, dict):
        return fields
    if is_custom(fields):
        keys = {key: value for key, value in fields.items() if key != "name"}
        return {"name": CUSTOM, "target": target_of(keys, "model")}
    return {key: value for key, value in fields.items() if key != TARGET}


def read_task(fields: Any) -> Any:
    """From `task` as it is in YAML to a `Target`, or None for the built-in losses and metrics."""
    if not isinstance(fields, dict):
        return fields
    if fields.get(TARGET) is not None:
        return target_of(fields, "task")
    if keys := [key for key in fields if key != TARGET]:
        raise ShardwrightError(f"task.{keys[0]} applies only with task.{TARGET}=my_pkg.MyTask")
    return None


def yaml_fields(target: Target | None) -> dict[str, Any]:
    return {TARGET: None} if target is None else {TARGET: target.path} | target.keys


def with_free_keys(overrides: Sequence[str]) -> list[str]:
    """Where an override names a class, its keys are set with or without a plus."""
    keys = [override.partition("=")[0].lstrip("+") for override in overrides]
    free = tuple(f"{section}." for section in SECTIONS if f"{section}.{TARGET}" in keys)
    return [
        f"++{override.lstrip('+')}" if key.startswith(free) else override
        for key, override in zip(keys, overrides, strict=True)
    ]
