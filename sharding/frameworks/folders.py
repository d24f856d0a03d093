"""Checkpoints for training frameworks, which save to one name again and again."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.file_io import file_errors
from shardwright.sharding.checkpoint import manifest
from shardwright.sharding.checkpoint.loading import load_checkpoint
from shardwright.sharding.checkpoint.saving import communicator_of, save_checkpoint

SUBFOLDER = "shardwright"  # ours, within a folder that a framework saves


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path):
        raise ShardwrightError(
            f"a sharded model's checkpoint must be a folder that all ranks share, not {path}"
        )
    return Path(path)


def load_subfolder(folder: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    """`load_checkpoint` from the `SUBFOLDER` of a framework's checkpoint. Collective."""
    path = Path(folder, SUBFOLDER)
    with communicator_of(state).named(f"loading {path.parent.name}").raising_on_all_ranks():
        if os.path.isdir(folder) and not os.path.exists(path):
            raise ShardwrightError(
                f"{folder} has no subfolder '{SUBFOLDER}', so an unsharded run saved it. To start "
                "from its weights, load them into the model before shard(), and do not resume."
            )
    load_checkpoint(path, state)


def save_replacing(path: Path, state: Mapping[str, Any]) -> None:
    """`save_checkpoint`, but a checkpoint at `path` goes once the new one is whole. Collective."""
    comm = communicator_of(state).named(f"saving {path.name}")
    new = path.with_name(f".{path.name}.new")
    old = path.with_name(f".{path.name}.old")
    action = f"cannot write the checkpoint {path}"
    with comm.raising_on_all_ranks(), file_errors(action):
        if comm.rank == 0:
            if path.exists() and not (path / manifest.NAME).exists():
                raise ShardwrightError(f"{action}: it exists, and is no checkpoint of Shardwright")
            shutil.rmtree(new, ignore_errors=True)
    save_checkpoint(new, state)
    with comm.raising_on_all_ranks(), file_errors(action, f"It is whole in {new}."):
        if comm.rank == 0:
            if path.is_symlink():  # the checkpoint behind it has a name of its own
                path.unlink()
            elif path.exists():
                shutil.rmtree(old, ignore_errors=True)
                path.rename(old)
            new.rename(path)
            shutil.rmtree(old, ignore_errors=True)
