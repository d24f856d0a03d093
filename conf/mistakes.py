"""Turns the errors of Hydra and pydantic into one line with the key and the fix."""

import re
from dataclasses import fields as dataclass_fields
from itertools import pairwise

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from pydantic import ValidationError

from shardwright.conf.keys import GROUPS, known_keys, options
from shardwright.conf.overrides import BY_NAME, unescaped
from shardwright.conf.own_yaml import OwnYaml
from shardwright.errors import ShardwrightError, suggest


def explain_invalid(error: ValidationError) -> ShardwrightError:
    """Pydantic's first complaint, in terms of the config's keys."""
    first = error.errors()[0]
    path = [  # without the indices and the types that pydantic puts among the keys
        str(name)
        for above, name in pairwise(("", *first["loc"]))
        if str(name).isidentifier() or any(key.endswith(f".{above}") for key in BY_NAME)
    ]
    if len(path) > 1 and path[0] in GROUPS and path[1] in options(path[0]):
        del path[1]  # the tag of the union
    key = ".".join(path)
    if first["type"] == "unexpected_keyword_argument":
        if kind := BY_NAME.get(".".join(path[:2])):
            settings = [setting.name for setting in dataclass_fields(kind)]
            return ShardwrightError(f"unknown key '{key}'. {suggest(path[-1], settings)}")
        return _unknown_key(key)
    if key in GROUPS and first["type"] in ("model_attributes_type", "union_tag_not_found"):
        return ShardwrightError(
            f"{key} must extend one of {', '.join(options(key))}: name that in the defaults list"
        )
    reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if isinstance(first["input"], dict) and first["type"] == "value_error":
        return ShardwrightError(reason)  # about several keys, which it names
    return ShardwrightError(f"{key}={first['input']} is not valid: {reason}")


def explain_hydra_error(error: HydraException, own: OwnYaml) -> ShardwrightError:
    """Hydra's complaint, with the fix for it. Most of its errors differ only in their text."""
    message = str(error) or f"cannot merge the settings: {error.__cause__}"
    if isinstance(error, MissingConfigException):
        group, _, option = str(error.missing_cfg_file).partition("/")
        if choices := own.options(group):
            return ShardwrightError(f"unknown {group} '{option}'. {suggest(option, choices)}")
    if match := re.match(r"(\w+) appears more than once|Multiple values for (\w+)", message):
        group = match[1] or match[2]
        if own.folders and group in GROUPS:
            return ShardwrightError(
                f"{group} is chosen twice. In a defaults list, write `override /{group}: NAME`."
            )
    if match := re.match(r"Could not override '([^']+)'", message):
        if match[1] == "experiment":
            return ShardwrightError("a preset is added with a plus: +experiment=NAME")
        return _unknown_key(unescaped(match[1]))
    if match := re.match(r"Ambiguous value for argument '([^=]+)=(.*)'", message):
        key, value = match.groups()
        if key.endswith("path") or key == "input":
            several = "For several files, give their folder or a glob."
        else:
            several = f"For a list, write '{key}=[{value}]'."
        return ShardwrightError(
            f"{key}={value}: a comma separates values. If it is part of one, write "
            f"\"{key}='{value}'\". {several} To sweep over them, add --multirun."
        )
    if not isinstance(error, OverrideParseException):
        lines = message.splitlines()
        opening = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
        return ShardwrightError(opening + _cause(error))
    return ShardwrightError(
        f"cannot read the overrides: {message.splitlines()[0]}. Each is key=value; quote a value "
        "with special characters, as in \"data.path='a,b (1).csv'\"."
    )


def _cause(error: Exception) -> str:
    return f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""


def _unknown_key(key: str) -> ShardwrightError:
    if key.startswith(tuple(f"{mapping}." for mapping in BY_NAME)):
        return ShardwrightError(
            f"a table's or column's own settings are added with a plus: +{key}=..."
        )
    choices = known_keys()
    if choices.get(key):
        return ShardwrightError(f"{key} applies only with {' or '.join(choices[key])}")
    last_name = key.rpartition(".")[2]
    same_name = [known for known in choices if known.endswith(f".{last_name}")]
    advice = f"Did you mean '{same_name[0]}'?" if len(same_name) == 1 else suggest(key, choices)
    return ShardwrightError(f"unknown key '{key}'. {advice}")
