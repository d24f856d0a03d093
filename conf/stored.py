"""A `Config` as a run stores it: as JSON fields in a checkpoint, and as config.yaml."""

import re
from typing import Any

import yaml
from omegaconf import OmegaConf

from shardwright.conf.compose import CONFIG_ADAPTER, compose_yaml
from shardwright.conf.schema import Config


def to_fields(config: Config) -> dict[str, Any]:
    """The config as nested JSON values, which `from_fields` reads again."""
    return dict(CONFIG_ADAPTER.dump_python(config, mode="json"))


def from_fields(fields: dict[str, Any]) -> Config:
    """A stored config. Keys that have been added since it was stored get their defaults."""
    groups = [f"{group}={fields[group]['name']}" for group in ("data", "model")]
    return CONFIG_ADAPTER.validate_python(
        _merged(OmegaConf.to_container(compose_yaml(groups)), fields)
    )


def _merged(defaults: Any, stored: Any) -> Any:
    """Not OmegaConf.merge, which would take a stored "${...}" for an interpolation."""
    if not (isinstance(defaults, dict) and isinstance(stored, dict)):
        return stored
    return defaults | {key: _merged(defaults.get(key), value) for key, value in stored.items()}


def to_yaml(config: Config) -> str:
    """Given back as --config-name, it means the same config."""
    return yaml.safe_dump(_without_interpolations(to_fields(config)), sort_keys=False)


def _without_interpolations(value: Any) -> Any:
    """Each `${` in a value is escaped for OmegaConf, and so are the backslashes before it."""
    if isinstance(value, dict):
        return {key: _without_interpolations(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_interpolations, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
