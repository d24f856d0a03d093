"""`_target_`: the key that names a class, for a model or a task. Nothing here imports one."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import yaml

TARGET = "_target_"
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


def is_custom(model: Mapping[str, Any]) -> bool:
    """Whether these fields of `model` name a class other than a built-in model's own."""
    built_in = built_in_targets().get(str(model.get("name")))
    return bool(model.get(TARGET, built_in) != built_in)


def nested_model(fields: Any) -> Any:
    """From `model` as it is in YAML to the fields of its dataclass."""
    if not isinstance(fields, dict):
        return fields
    keys = {key: value for key, value in fields.items() if key != TARGET}
    if not is_custom(fields):
        return keys
    keys.pop("name", None)
    return {"name": CUSTOM, TARGET: fields[TARGET], "keys": keys}
