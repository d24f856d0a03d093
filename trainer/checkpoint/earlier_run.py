"""What the data takes from the run in checkpoint.warm_start or continue_from, without torch."""

from dataclasses import replace
from pathlib import Path

from shardwright.conf.data_schema import TableData
from shardwright.conf.keys import flat_fields
from shardwright.conf.schema import Config
from shardwright.conf.stored import to_fields
from shardwright.errors import ShardwrightError, listing
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.trainer.checkpoint.saved_runs import (
    own_assets,
    run_metadata,
    saved_config,
    split_run_name,
    verified_checkpoint,
)
from shardwright.trainer.data.click.prepared import read_encoding
from shardwright.trainer.data.click.resolving import given_roles
from shardwright.trainer.data.files import Reuse
from shardwright.urls import is_url, join_url, split_options

# These decide what the weights and the optimizer's state are.
_CONTINUED_PREFIXES = (
    "model.",
    "data.name",
    "train.table_precision",
    "train.dense_precision",
    "optim.dense.name",
    "optim.tables.name",
)
_FREE_KEYS = ("model.dropout", "model.init_std")


def reuse_for(config: Config) -> Reuse | None:
    """A run that has saved has its own assets, and so outlives the run that it started from."""
    if config.checkpoint.source is None:
        return None
    refuse_writing_to_earlier_run(config)
    try:
        checkpoint = verified_checkpoint(*config.checkpoint.source)
    except ShardwrightError:
        if assets := own_assets(config.run_dir):
            return Reuse(assets)
        raise
    if not config.checkpoint.continue_from:
        return Reuse(checkpoint / "assets")
    _check_can_continue(config, checkpoint)
    return Reuse(checkpoint / "assets", growing=True, held_keys=_held_keys(checkpoint))


def with_earlier_roles(config: Config, reuse: Reuse | None) -> Config:
    """Prepared data of format 1 has no roles, so those of a continued run come from its config."""
    data = config.data
    if not (reuse and reuse.growing and isinstance(data, TableData)):
        return config
    if given_roles(data) or read_encoding(reuse.assets).roles:
        return config
    earlier = saved_config(reuse.assets.parent).data
    roles = {key: getattr(earlier, key) for key in ("categorical", "multi_valued", "numeric")}
    return replace(config, data=replace(data, **roles))


def describe_start(source: str, checkpoint: Path) -> list[str]:
    """Lines on the `checkpoint` that checkpoint.continue_from=`source` has led to."""
    position = run_metadata(checkpoint)["position"]
    step, best_step = position["step"], position["best_step"]
    lines = [f"Continuing {source} from its step {step:,}."]
    if split_run_name(source)[1]:  # the user has chosen it
        return lines
    if position.get("finished") is False and step != best_step:
        lines.append("warning: that run had not finished, so it may not have seen all its rows.")
    if best_step not in (None, step):
        best = join_url(source, "best")
        lines.append(
            f"Its step {best_step:,} scored best: checkpoint.continue_from={best} takes it."
        )
    return lines


def refuse_writing_to_earlier_run(config: Config) -> None:
    """A run must write to neither the folder nor the mirror that it continues."""
    if not config.checkpoint.continue_from:
        return
    given = _resolved(config.checkpoint.continue_from)
    source, _ = split_run_name(given)
    for key, place in (
        ("checkpoint.mirror", config.checkpoint.mirror),
        ("run_dir", config.run_dir),
    ):
        if place and _resolved(place) in (source, given):
            raise ShardwrightError(
                "checkpoint.continue_from starts a new run, and leaves the earlier one as it is: "
                f"give another {key} than {place}"
            )


def _resolved(place: str) -> str:
    place = place.removeprefix("file://")
    if is_url(place):
        return split_options(place)[0].rstrip("/")
    return str(Path(place).expanduser().resolve())


def _check_can_continue(config: Config, checkpoint: Path) -> None:
    before, now = (flat_fields(to_fields(each)) for each in (saved_config(checkpoint), config))
    keys = [key for key in before | now if key.startswith(_CONTINUED_PREFIXES)]
    if before["model.name"] != now["model.name"]:
        keys = ["model.name"]
    changes = [
        f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in keys
        if key not in _FREE_KEYS and (before.get(key) or None) != (now.get(key) or None)
    ]
    if changes:
        raise ShardwrightError(
            f"cannot continue {config.checkpoint.continue_from}: {listing(changes)}. Give that "
            "run's settings. With another optimizer, checkpoint.warm_start takes the weights alone."
        )


def _held_keys(checkpoint: Path) -> dict[str, int]:
    """By dynamic table. A collection has table NAME under `tables.NAME.weight`."""
    return {
        path.split(".")[-2]: stored["shape"][0]
        for path, stored in read_manifest(checkpoint)["tensors"].items()
        if path.startswith("model/") and "keys" in stored
    }
