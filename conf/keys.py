"""The config's groups and its dotted keys, as Hydra's overrides spell them."""

from importlib import resources
from typing import Any

import yaml

from shardwright.conf.own_yaml import OwnYaml

GROUPS = ("data", "model", "experiment")


def options(group: str) -> list[str]:
    """The choices for a config group."""
    return OwnYaml().options(group)


def flat_fields(fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested fields by their dotted keys. An empty mapping counts as a value."""
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        if value and isinstance(value, dict):
            flat |= flat_fields(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def known_keys() -> dict[str, list[str]]:
    """Each dotted key, and the choices such as `model=dcnv2` that bring it. Empty if common."""
    folder = resources.files("shardwright.conf")
    common = yaml.safe_load(folder.joinpath("config.yaml").read_text())
    del common["defaults"]
    choices: dict[str, list[str]] = {key: [] for key in (*flat_fields(common), *GROUPS)}
    for group in ("data", "model"):
        for option in options(group):
            document = yaml.safe_load(folder.joinpath(group, f"{option}.yaml").read_text())
            fields = document.get(group, document)
            if "name" not in fields:  # a variant of another option
                continue
            for key in flat_fields(fields, f"{group}."):
                choices.setdefault(key, []).append(f"{group}={option}")
    return choices
