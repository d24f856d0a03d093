"""The first look at the files: which are read, the columns' roles, and what is left out."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from shardwright.conf.data_schema import ClickFiles, TableData
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.encode import roles
from shardwright.trainer.data.click.encode.list_forms import with_list_forms
from shardwright.trainer.data.click.encode.sample import first_block, is_index
from shardwright.trainer.data.click.prepared import read_encoding
from shardwright.trainer.data.click.recipe import Recipe, Roles
from shardwright.trainer.data.click.resolving import given_roles, label_columns, recipe_for
from shardwright.trainer.data.click.rules import Rules
from shardwright.trainer.data.formats.detect import open_source
from shardwright.trainer.data.formats.folders import partition_of
from shardwright.trainer.data.formats.names import plain
from shardwright.trainer.data.formats.source import Source, find_columns


def open_file(path: Path, config: ClickFiles, expected_names: list[str], rules: Rules) -> Source:
    partition = partition_of(path) if rules.partitions and config.name == "table" else {}
    return open_source(path, config, expected_names, partition, vectors=rules.numbers_in_lists)


def recipe_of_files(recipe: Recipe, key: str, *, grouped: bool) -> Recipe:
    """The recipe for the files that the config's `key` names. Only data.path is ordered by time."""
    return replace(
        recipe,
        time=recipe.time if key == "data.path" else None,
        group=recipe.group if grouped else None,
    )


def survey_files(
    config: ClickFiles,
    groups: dict[str, list[Path]],
    assets: Path | None,
    rules: Rules,
    *,
    labelled: bool,
) -> dict[str, Any]:
    """The roles, and the numbers of the files to read. Every header is checked now.

    `groups` has the files by the config key that names them, with the training files first.
    """
    column_roles = given_roles(config)
    reasons: dict[str, str] = {}
    choices: dict[str, str] = {}
    inferred = column_roles is None and assets is None and config.name == "table"
    if assets:
        earlier = read_encoding(assets).roles_under(config)
        column_roles = replace(
            column_roles or earlier, weighted=earlier.weighted, vectors=earlier.vectors
        )
    expected_names = _expected_names(
        config, column_roles, labelled=labelled, timed="data.path" in groups, inferred=inferred
    )
    sources, unlabelled = _open_groups(config, groups, expected_names, rules, labelled=labelled)

    train_sources = list(next(iter(sources.values())).values())
    if column_roles is None:
        column_roles, reasons, choices = roles.infer_roles(train_sources, config, rules)
    elif rules.numbers_in_lists and isinstance(config, TableData) and not assets:
        names = replace(column_roles, categorical=()).columns
        first_rows = first_block(train_sources, names)
        column_roles, choices = with_list_forms(column_roles, first_rows, config, rules)
    recipe = recipe_for(config, column_roles, rules, labelled=labelled)
    grouped = all(  # rows to score may lack the column
        plain(recipe.group) in map(plain, source.header)
        for _, source in sources.get("input", {}).values()
        if recipe.group
    )
    if assets:
        other_reason = "no feature of the run"
    elif inferred:
        other_reason = "not in the first file"
    else:
        other_reason = "not named in the data keys"
    left_out: dict[str, str] = {}
    for key, group in sources.items():
        columns = recipe_of_files(recipe, key, grouped=grouped).columns
        for path, source in group.values():
            if inferred:  # a key that the first file has may come late in this one
                source = _with_columns(path, source, config, list(columns), rules)
            for title, reason in _unread(path, source, columns, config).items():
                left_out.setdefault(title, reason or reasons.get(title, other_reason))
    return {
        "roles": asdict(column_roles),
        "files": {key: list(group) for key, group in sources.items()},
        "inferred": inferred,
        "grouped": grouped,
        "left_out": left_out,
        "choices": choices,
        "unlabelled": unlabelled,
    }


def _expected_names(
    config: ClickFiles, column_roles: Roles | None, *, labelled: bool, timed: bool, inferred: bool
) -> list[str]:
    """The columns that the config names, by which a file's header is told from its other lines."""
    names: list[str] = []
    if labelled:
        names.extend(label.name for label in label_columns(config))
    if labelled and isinstance(config, TableData):
        time = config.time if timed else None
        names.extend(filter(None, [config.weight, config.group, time]))
    if inferred and isinstance(config, TableData):
        names.extend([*config.ignore, *config.per_column])
    if column_roles:
        names.extend(column_roles.columns)
    names.extend(entry.weights for entry in config.per_column.values() if entry.weights)
    return names


def _open_groups(
    config: ClickFiles,
    groups: dict[str, list[Path]],
    expected_names: list[str],
    rules: Rules,
    *,
    labelled: bool,
) -> tuple[dict[str, dict[int, tuple[Path, Source]]], list[str]]:
    """Each group's files that have rows, by their numbers, and the files that lack the label."""
    label = label_columns(config)[0].name
    unlabelled = []
    number = -1  # of the file, counted through all groups
    sources: dict[str, dict[int, tuple[Path, Source]]] = {key: {} for key in groups}
    for key, paths in groups.items():
        for path in paths:
            number += 1
            if config.name == "criteo" and re.search(r"_(labels|sparse\w*)\.np[yz]$", path.name):
                continue  # read with its day's dense file
            source = open_file(path, config, expected_names, rules)
            lacks_label = labelled and label not in map(plain, source.header)
            if source.header and lacks_label and config.name != "table":
                unlabelled.append(str(path))
            elif source.header:
                sources[key][number] = path, source
        if paths and not sources[key]:
            problem = "has no labels" if unlabelled else "holds no rows"
            raise ShardwrightError(f"{key}: {(unlabelled or paths)[-1]} {problem}")
    return sources, unlabelled


def _with_columns(
    path: Path, source: Source, config: ClickFiles, names: list[str], rules: Rules
) -> Source:
    """The source, opened again if its header lacks any of these names."""
    if set(map(plain, names)) <= set(map(plain, source.header)):
        return source
    return open_file(path, config, names, rules)


def _unread(
    path: Path, source: Source, columns: dict[str, str], config: ClickFiles
) -> dict[str, str | None]:
    """The titles that are not among `columns`, each with the reason if it needs no inference."""
    read = set(find_columns(path, source, columns))
    # Rows to score may keep their labels, weights, groups and times, which are not reported.
    targets = {plain(label.name) for label in label_columns(config)}
    ignored = set()
    if isinstance(config, TableData):
        ignored = set(map(plain, config.ignore))
        targets.update(map(plain, filter(None, [config.weight, config.group, config.time])))
    unread: dict[str, str | None] = {}
    for position, title in enumerate(source.header):
        if position in read or plain(title) in targets:
            continue
        if plain(title) in ignored:
            unread[title.strip()] = "in data.ignore"
        elif not title.strip():
            unread[f"column {position + 1}"] = "without a name"
        elif is_index(title):
            unread[title.strip()] = "a data frame's index"
        elif not any(plain(name).startswith(f"{plain(title)}.") for name in columns):
            unread[title.strip()] = source.unusable.get(title)
    return unread
