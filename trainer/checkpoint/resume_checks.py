"""What must stay the same for a run to be resumed."""

from dataclasses import replace
from pathlib import Path

from shardwright.conf.compose import flat_fields, from_fields, to_fields
from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError, listing
from shardwright.trainer.checkpoint.saved_runs import run_metadata
from shardwright.trainer.data.click.prepared import read_encoding
from shardwright.trainer.tasks.spec import TaskSpec

_FIXED_PREFIXES = (
    "seed",
    "model.",
    "data.",
    "train.batch_size",
    "train.shuffle",
    "train.table_precision",
    "train.dense_precision",
    "optim.dense.name",
    "optim.tables.name",
)
# Files may move: their content is compared.
_FREE_KEYS = (
    "data.path",
    "data.eval_path",
    "data.cache_dir",
    "data.skip_malformed",
    "model.dropout",
)
# Of a dynamic table, these may change. Of any other, the rows or the digest then differ.
_CAPACITY_SUFFIXES = ("max_table_rows", "eviction")


def check_same_run(checkpoint: Path, config: Config, spec: TaskSpec, run: Path) -> None:
    metadata = run_metadata(checkpoint)
    saved = flat_fields(to_fields(from_fields(metadata["config"])))
    now = flat_fields(to_fields(config))
    dynamic = any(table.dynamic for table in spec.tables)
    changes = [
        f"{key} was {saved.get(key)} and is now {value}"
        for key, value in now.items()
        if key.startswith(_FIXED_PREFIXES)
        and not (dynamic and key.endswith(_CAPACITY_SUFFIXES))
        and key not in _FREE_KEYS
        and saved.get(key) != value
    ]
    if (
        not changes
        and metadata["data"] != spec.digest
        and not _matches_format_1_data(checkpoint, spec)
    ):
        changes = [f"the data in data.path ({now.get('data.path')}) or data.eval_path has changed"]
    if changes:
        raise ShardwrightError(
            f"cannot resume {run}: {listing(changes)}. Undo that, or choose a new run_dir, where "
            f"checkpoint.warm_start={run} starts from these weights."
        )


def _matches_format_1_data(checkpoint: Path, spec: TaskSpec) -> bool:
    """Whether the data is that of a run on format 1, whose digest is of files of another layout."""
    if not spec.by_blocks:
        return False
    from shardwright.trainer.data.click.encode.writing import read_vocabulary  # it loads Arrow

    saved_folder = checkpoint / "assets"
    current_folder = spec.assets[0].parent
    saved = read_encoding(saved_folder)
    current = read_encoding(current_folder)
    if saved.format_version != 1:
        return False
    if replace(saved.shape, resident_bytes=0) != replace(current.shape, resident_bytes=0):
        return False
    return all(
        read_vocabulary(saved_folder, table).equals(read_vocabulary(current_folder, table))
        for table in range(len(current.shape.features))
    )
