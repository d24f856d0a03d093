"""What must stay the same for a run to be resumed."""

from dataclasses import replace
from pathlib import Path

from shardwright.conf.compose import flat_fields, from_fields, to_fields
from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError, listing
from shardwright.trainer.checkpoint.saved_runs import run_metadata
from shardwright.trainer.data.click.prepared import read_encoding
from shardwright.trainer.tasks.spec import TaskSpec

_FIXED = (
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
_FREE = ("data.path", "data.eval_path", "data.cache_dir", "data.skip_malformed", "model.dropout")
# Of a dynamic table, these may change. Of any other, the rows or the digest then differ.
_OF_CAPACITY = ("max_table_rows", "eviction")


def check_same_run(checkpoint: Path, config: Config, spec: TaskSpec, run: Path) -> None:
    facts = run_metadata(checkpoint)
    saved, now = (
        flat_fields(to_fields(from_fields(facts["config"]))),
        flat_fields(to_fields(config)),
    )
    dynamic = any(table.dynamic for table in spec.tables)
    changes = [
        f"{key} was {saved.get(key)} and is now {value}"
        for key, value in now.items()
        if key.startswith(_FIXED)
        and not (dynamic and key.endswith(_OF_CAPACITY))
        and key not in _FREE
        and saved.get(key) != value
    ]
    if not changes and facts["data"] != spec.digest and not _as_in_format_1(checkpoint, spec):
        changes = [f"the data in data.path ({now.get('data.path')}) or data.eval_path has changed"]
    if changes:
        raise ShardwrightError(
            f"cannot resume {run}: {listing(changes)}. Undo that, or choose a new run_dir, where "
            f"checkpoint.warm_start={run} starts from these weights."
        )


def _as_in_format_1(checkpoint: Path, spec: TaskSpec) -> bool:
    """Whether the data is that of a run on format 1, whose digest is of files of another layout."""
    if not spec.by_blocks:
        return False
    from shardwright.trainer.data.click.encode.writing import read_vocabulary  # it loads Arrow

    folders = checkpoint / "assets", spec.assets[0].parent
    before, now = map(read_encoding, folders)
    return (
        before.format_version == 1
        and replace(before.shape, resident_bytes=0) == replace(now.shape, resident_bytes=0)
        and all(
            read_vocabulary(folders[0], table).equals(read_vocabulary(folders[1], table))
            for table in range(len(now.shape.features))
        )
    )
