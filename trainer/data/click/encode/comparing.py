"""Compares new data with an earlier run's: what must be the same, and how its tables have grown."""

from pathlib import Path

from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.encode import unknown
from shardwright.trainer.data.click.prepared import (
    Encoding,
    read_encoding,
)
from shardwright.trainer.data.click.recipe import Recipe
from shardwright.trainer.data.files import Reuse


def check_same_meanings(earlier: Encoding, recipe: Recipe) -> None:
    """Raise unless each label and each input of the model means what it did in `earlier`."""
    _check_same_labels(earlier, recipe)
    earlier_names = [feature.name for feature in earlier.shape.features]
    names = [feature.name for feature in recipe.features]
    reordered = earlier.meanings and list(earlier.meanings) != list(recipe.meanings)
    if reordered or earlier_names != names or len(earlier.mean) != len(recipe.number_columns):
        raise ShardwrightError("the data keys name other columns than the earlier run's")
    for name, meaning in recipe.meanings.items():
        if earlier.meanings and earlier.meanings[name] != meaning:
            raise ShardwrightError(
                f"'{name}' is {meaning}, and in the earlier run {earlier.meanings[name]}. Give "
                "that run's data keys, such as data.ids and data.per_column."
            )


def _check_same_labels(earlier: Encoding, recipe: Recipe) -> None:
    before, now = (
        [(label.name, label.kind) for label in labels]
        for labels in (earlier.shape.labels, recipe.labels)
    )
    # A label may have another name, but not that of another of the earlier run's outputs.
    moved = any(
        name in dict(before) and name != old
        for (name, _), (old, _) in zip(now, before, strict=False)
    )
    if moved or [kind for _, kind in before] != [kind for _, kind in now]:
        old, new = (", ".join(f"{name} ({kind})" for name, kind in each) for each in (before, now))
        raise ShardwrightError(f"data.label has {new}, and the earlier run had {old}")


def describe_growth(recipe: Recipe, rows: dict[str, int], reuse: Reuse, output: Path) -> list[str]:
    """Each table's new and kept ids. Only a vocabulary has them all: others have a sample.

    `rows` has each table's rows now, and `output` is the folder of the new data.
    """
    earlier_tables = read_encoding(reuse.assets).shape.tables
    held_keys = reuse.held_keys
    before = unknown.read_seen(reuse.assets)
    now = unknown.read_seen(output)
    lines = []
    for table in recipe.tables:
        name = table.name
        if table.ids == "vocabulary":
            kept = earlier_tables[name][0].rows - 1
            counts = f"{rows[name] - 1 - kept:,} new, {kept:,} kept"
        elif name in before:
            new, kept = unknown.count_new_keys(before[name], now[name])
            about = "" if now[name].is_whole else "about "
            counts = f"{about}{new:,} new, {held_keys.get(name, kept):,} kept"
        elif table.ids == "buckets":
            continue
        else:
            kept_keys = f"{held_keys[name]:,} kept; " if name in held_keys else ""
            counts = f"{kept_keys}the earlier run has no record by which to count the new"
        lines.append(f"'{name}': {counts}")
    return lines
