"""From Hydra overrides to a checked, frozen `Config`.

This uses Hydra's compose API and not `@hydra.main`, which would make a folder for every rank.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from shardwright.conf.data_schema import ClickFiles, SyntheticData
from shardwright.conf.keys import flat_fields, options
from shardwright.conf.mistakes import explain_hydra_error, explain_invalid
from shardwright.conf.overrides import for_hydra, key_of, restore_names
from shardwright.conf.own_yaml import OwnYaml, chosen_group, explain_yaml_error, read_yaml
from shardwright.conf.schema import Config
from shardwright.conf.targets import CUSTOM, TARGET, built_in_targets, is_custom, with_free_keys
from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import SAMPLES_PER_RANK
from shardwright.urls import refuse_broken_url, refuse_credentials

CONFIG_ADAPTER = TypeAdapter(Config)
_NO_FILES = OwnYaml()


def load_config(overrides: Sequence[str] = (), own: OwnYaml = _NO_FILES) -> Config:
    """The config that these overrides describe, over the user's own files if there are any."""
    try:
        fields = OmegaConf.to_container(
            compose_yaml(overrides, own), resolve=True, throw_on_missing=True
        )
    except MissingMandatoryValue as error:
        raise ShardwrightError(f"{error.full_key} is needed: add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise ShardwrightError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    for key, value in flat_fields(cast(dict[str, Any], fields)).items():
        if isinstance(value, str):
            refuse_credentials(key, value)
            refuse_broken_url(key, value)
    try:
        config = CONFIG_ADAPTER.validate_python(fields)
    except ValidationError as error:
        raise _with_file(explain_invalid(error), overrides, own) from None
    config = _with_all_new_rows(config, overrides, own)
    config = _with_workload_model(config, overrides, own)
    return _with_table_names(_with_workload_batch(config, overrides))


def _with_all_new_rows(config: Config, overrides: Sequence[str], own: OwnYaml) -> Config:
    """A run that continues another holds no rows out unless it is told to."""
    if not config.checkpoint.continue_from or not isinstance(config.data, ClickFiles):
        return config
    if "data.eval_fraction" in given_keys(overrides, own):
        return config
    return replace(config, data=replace(config.data, eval_fraction=0.0))


def _with_file(error: ShardwrightError, overrides: Sequence[str], own: OwnYaml) -> ShardwrightError:
    """The error, which also names the user's file if the key that it begins with is set there."""
    match = re.match(r"(?:unknown key ')?([\w.]+)", str(error))
    if not (match and own.folders) or match[1] in map(key_of, overrides):
        return error
    for file, keys in _keys_by_file(overrides, own).items():
        if any(f"{key}.".startswith(f"{match[1]}.") for key in keys):
            return ShardwrightError(f"{file}: {error}")
    return error


def _keys_by_file(overrides: Sequence[str], own: OwnYaml) -> dict[Path, list[str]]:
    """The dotted keys that each of the user's files in use sets, and the groups that it chooses."""
    return _keys_of_chosen_files(compose_yaml(overrides, own, with_hydra=True), own)


def _keys_of_chosen_files(config: DictConfig, own: OwnYaml) -> dict[Path, list[str]]:
    choices = config.hydra.runtime.choices
    options_in_use = {file: read_yaml(file) for file in own.chosen_files(choices)}
    keys = {}
    for file, fields in (own.documents | options_in_use).items():
        in_group = file in options_in_use and "@package _global_" not in file.read_text()
        keys[file] = list(flat_fields(fields, f"{file.parent.name}." if in_group else ""))
        keys[file] += filter(None, map(chosen_group, fields.get("defaults", [])))
    return keys


def given_keys(overrides: Sequence[str], own: OwnYaml = _NO_FILES) -> set[str]:
    """The dotted keys and the groups that the user sets: by overrides, presets or own files."""
    config = compose_yaml(overrides, own)
    keys = {key for keys in _keys_by_file(overrides, own).values() for key in keys}
    for override in overrides:
        parsed = OverridesParser.create().parse_override(for_hydra(override))
        keys |= set(flat_fields({key_of(override): parsed.value()}))
    fields: Any = OmegaConf.to_container(config)
    groups = [f"{group}={fields[group]['name']}" for group in ("data", "model")]
    default_fields: Any = OmegaConf.to_container(compose_yaml(groups))
    defaults = flat_fields(default_fields)
    return keys | {key for key, value in flat_fields(fields).items() if defaults.get(key) != value}


def _with_workload_model(config: Config, overrides: Sequence[str], own: OwnYaml) -> Config:
    """A file of tables is joined with a click model if the user has said anything of one."""
    planner = config.planner
    if planner.tables is None or planner.dense is not None:
        return config
    is_given = any(key.partition(".")[0] == "model" for key in given_keys(overrides, own))
    takes_tables = isinstance(config.data, SyntheticData | ClickFiles)
    return replace(config, planner=replace(planner, dense=is_given and takes_tables))


def _with_workload_batch(config: Config, overrides: Sequence[str]) -> Config:
    """A file of tables has no batch size of its own, and the trainer's default is for a laptop."""
    if config.planner.tables is None or config.planner.batch_per_rank:
        return config
    if any("train.batch_size=" in override for override in overrides):
        return config
    groups = [f"data={config.data.name}", f"model={config.model.name}"]
    if config.train.batch_size != compose_yaml(groups).train.batch_size:  # a preset has set it
        return config
    return replace(config, planner=replace(config.planner, batch_per_rank=SAMPLES_PER_RANK))


def _with_table_names(config: Config) -> Config:
    """A column's name stands for its table's, which has an underscore for each dot."""
    if not isinstance(config.data, ClickFiles) or config.planner.tables:
        return config
    if config.model.name == CUSTOM:  # its tables may be named by their modules' dotted paths
        return config

    def by_table(entries: dict[str, Any]) -> dict[str, Any]:
        return {name.replace(".", "_"): entry for name, entry in entries.items()}

    return replace(
        config,
        optim=replace(config.optim, per_table=by_table(config.optim.per_table)),
        planner=replace(config.planner, constraints=by_table(config.planner.constraints)),
        checkpoint=replace(config.checkpoint, tables=by_table(config.checkpoint.tables)),
    )


def compose_yaml(
    overrides: Sequence[str], own: OwnYaml = _NO_FILES, *, with_hydra: bool = False
) -> DictConfig:
    """The config as Hydra composes it, unchecked."""
    primary, search = own.hydra_arguments()
    try:
        with initialize_config_module("shardwright.conf", version_base="1.3"):
            config = compose(
                primary,
                [*search, *map(for_hydra, with_free_keys(overrides))],
                return_hydra_config=True,
            )
    except HydraException as error:
        raise own.with_names(explain_hydra_error(error, own)) from None
    except (yaml.YAMLError, ValueError, OSError, RecursionError) as error:
        if not own.folders:
            raise
        raise own.with_names(explain_yaml_error(error, own.primary)) from None
    own.chosen_files(config.hydra.runtime.choices)
    _refuse_undone_choices(overrides, own)
    _drop_inherited_keys(config, overrides, own)
    if not with_hydra:
        with open_dict(config):
            del config["hydra"]
    restore_names(config)
    return config


def _refuse_undone_choices(overrides: Sequence[str], own: OwnYaml) -> None:
    """Hydra lays a file's keys over the option that `model=NAME` picks, even its name and class."""
    given = {key_of(override): override.partition("=")[2] for override in overrides}
    for group in ("data", "model"):
        option = given.get(group)
        if option not in options(group) or option == CUSTOM or f"{group}.{TARGET}" in given:
            continue
        for file, fields in own.documents.items():
            keys = flat_fields(fields)
            for key, value in (("name", option), (TARGET, built_in_targets().get(str(option)))):
                if (found := keys.get(f"{group}.{key}", value)) != value:
                    raise ShardwrightError(
                        f"{group}={option} would have no effect, since {file} sets {group}.{key}="
                        f"{found}. To switch between them, move the file's `{group}` section to "
                        f"{file.parent / group / 'NAME.yaml'}, which is then {group}=NAME."
                    )


def _drop_inherited_keys(config: DictConfig, overrides: Sequence[str], own: OwnYaml) -> None:
    """A user's class gets the keys that the user sets, and none from a built-in model or preset."""
    model = config.get("model")
    if not isinstance(model, DictConfig):
        return
    fields: Any = OmegaConf.to_container(model)
    if not is_custom(fields):
        return
    given = [*map(key_of, overrides), *chain(*_keys_of_chosen_files(config, own).values())]
    if "model.name" in map(key_of, overrides):
        raise ShardwrightError("model.name cannot be a key of your class: call it something else")
    with open_dict(model):
        if fields.get("name") in built_in_targets():
            for key in fields.keys() - {TARGET}:
                if not any(f"{each}.".startswith(f"model.{key}.") for each in given):
                    del model[key]
        model.name = CUSTOM
