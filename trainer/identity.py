"""What must stay the same for a run to be resumed."""

from pathlib import Path
from typing import Any

from shardwright.conf.compose import flat_fields, to_fields
from shardwright.conf.schema import Config
from shardwright.planner.errors import ShardwrightError, listing
from shardwright.trainer.setup import Setup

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
_FREE = ("data.path", "data.eval_path", "data.cache_dir", "model.dropout")


def check_same_run(facts: dict[str, Any], config: Config, setup: Setup, run: Path) -> None:
    saved, now = flat_fields(facts["config"]), flat_fields(to_fields(config))
    changes = [
        f"{key} was {saved[key]} and is now {value}"
        for key, value in now.items()
        if key.startswith(_FIXED) and key not in _FREE and saved.get(key, value) != value
    ]
    if not changes and facts["data"] != setup.digest:
        changes = [f"the data in data.path ({now.get('data.path')}) or data.eval_path has changed"]
    if changes:
        raise ShardwrightError(
            f"cannot resume {run}: {listing(changes)}. Undo that, or choose a new run_dir, where "
            f"checkpoint.warm_start={run} starts from these weights."
        )
