"""Checkpoints for training frameworks, which save to one name again and again."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.file_io import file_errors
from shardwright.sharding.checkpoint import manifest
from shardwright.sharding.checkpoint.saving import communicator_of, save_checkpoint


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path):
        raise ShardwrightError(
            f"a sharded model's checkpoint must be a folder that all ranks share, not {path}"
        )
    return Path(path)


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
