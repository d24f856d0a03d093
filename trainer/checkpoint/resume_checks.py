"""What must stay the same for a run to be resumed, or for its held-out rows to be scored."""

from dataclasses import replace
from pathlib import Path, PurePath

from shardwright.conf.data_schema import MOVABLE_KEYS
from shardwright.conf.keys import flat_fields
from shardwright.conf.schema import Config
from shardwright.conf.stored import to_fields
from shardwright.errors import ShardwrightError, listing
from shardwright.sharding.checkpoint.manifest import check_assets, read_manifest
from shardwright.trainer.checkpoint.saved_runs import run_metadata, saved_config
from shardwright.trainer.data.click.prepared import read_encoding
from shardwright.trainer.job import table_optimizers
from shardwright.trainer.tasks.spec import TaskSpec

_FIXED_PREFIXES = (
    "seed",
    "model.",
    "task.",
    "data.",
    "train.batch_size",
    "train.shuffle",
    "train.table_precision",
    "train.dense_precision",
    "optim.dense.name",
    "optim.tables.name",
)
_FREE_KEYS = (*MOVABLE_KEYS, "data.skip_malformed", "model.dropout")
# Of a dynamic table, these may change. Of any other, the rows or the digest then differ.
_CAPACITY_SUFFIXES = ("max_table_rows", "eviction", "expire_after")


def check_same_run(checkpoint: Path, config: Config, spec: TaskSpec, run: Path) -> None:
    if changes := changes_since(checkpoint, config, spec):
        raise ShardwrightError(
            f"cannot resume {run}: {changes}. Undo that, or choose a new run_dir, where "
            f"checkpoint.warm_start={run} starts from these weights, and "
            f"checkpoint.continue_from={run} goes on with new data."
        )


def changes_since(checkpoint: Path, config: Config, spec: TaskSpec) -> str:
    """What makes this another run than that of `checkpoint`, if anything."""
    saved = saved_config(checkpoint)
    changed = _changed_settings(saved, config)
    dynamic = any(table.dynamic for table in spec.tables)
    changes = [
        change
        for key, change in changed.items()
        if not (dynamic and key.endswith(_CAPACITY_SUFFIXES))
    ]
    before, now = saved.checkpoint.continue_from, config.checkpoint.continue_from
    if before and now and PurePath(before) != PurePath(now):
        changes.append(f"checkpoint.continue_from was {before} and is now {now}")
    if not changes and not is_same_data(checkpoint, spec):
        path = getattr(config.data, "path", None)
        changes = list(changed.values())  # the capacity of a table that is not dynamic
        changes = changes or [f"the data in data.path ({path}) or data.eval_path has changed"]
    return listing(changes or _changed_table_optimizers(saved, config, spec))


def check_same_optimizers(checkpoint: Path, config: Config, spec: TaskSpec) -> None:
    """For a run that continues that of `checkpoint`."""
    if changes := _changed_table_optimizers(saved_config(checkpoint), config, spec):
        raise ShardwrightError(
            f"cannot continue {config.checkpoint.continue_from}: {listing(changes)}. Undo that, or "
            "take the weights alone with checkpoint.warm_start."
        )


def is_same_data(checkpoint: Path, spec: TaskSpec) -> bool:
    """Whether `spec` has the run's rows, in their order, and holds the same ones out."""
    metadata = run_metadata(checkpoint)
    if "eval_rows" in metadata and metadata["eval_rows"] != spec.eval_rows:
        return False
    return bool(metadata["data"] == spec.digest) or _matches_format_1_data(checkpoint, spec)


def _changed_settings(saved: Config, config: Config) -> dict[str, str]:
    """A description of each fixed setting that differs, by its key."""
    before, now = (
        {key: value for key, value in flat_fields(to_fields(each)).items() if value != {}}
        for each in (saved, config)
    )
    return {
        key: f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in now | before
        if key.startswith(_FIXED_PREFIXES)
        and key not in _FREE_KEYS
        and before.get(key) != now.get(key)
    }


def _changed_table_optimizers(saved: Config, config: Config, spec: TaskSpec) -> list[str]:
    """A description of each table whose optimizer has another rule, or other state."""
    names = [table.name for table in spec.tables]
    before = table_optimizers(saved, names)
    changes = []
    for name, now in table_optimizers(config, names).items():
        if before[name].name != now.name:
            changes.append(
                f"optim.per_table.{name}.name was {before[name].name} and is now {now.name}"
            )
        elif before[name].state_names() != now.state_names():
            old, new = (each.hyperparameters()["momentum"] for each in (before[name], now))
            changes.append(f"the momentum of table '{name}' was {old} and is now {new}")
    return changes


def _matches_format_1_data(checkpoint: Path, spec: TaskSpec) -> bool:
    """Whether the data is that of a run on format 1, whose digest is of files of another layout."""
    if not spec.by_blocks:
        return False
    from shardwright.trainer.data.click.encode.vocabulary import read_vocabulary  # loads Arrow

    check_assets(checkpoint, read_manifest(checkpoint))
    saved_folder = checkpoint / "assets"
    current_folder = spec.assets[0].parent
    saved = read_encoding(saved_folder)
    current = read_encoding(current_folder)
    if saved.format_version != 1:
        return False
    label = replace(saved.shape.labels[0], name=current.shape.labels[0].name)  # it had no name
    if replace(saved.shape, labels=(label,), resident_bytes=0) != replace(
        current.shape, resident_bytes=0
    ):
        return False
    return all(
        read_vocabulary(saved_folder, table).equals(read_vocabulary(current_folder, table))
        for table in range(len(current.shape.features))
    )
