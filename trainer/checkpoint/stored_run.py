"""A run's checkpoints in a store, laid out as in its folder. This needs no torch.

A checkpoint is published once its manifest is there. That is uploaded last, and removed first.
"""

import re
import shutil
from collections.abc import Collection
from pathlib import Path

from shardwright.file_io import file_errors, fsync
from shardwright.sharding.checkpoint import manifest
from shardwright.trainer.remote.store import Store

_FOLDER = "checkpoints"


def step_name(step: int) -> str:
    return f"step_{step:08d}"


class StoredRun:
    def __init__(self, url: str, key: str) -> None:
        self.store = Store(url, key)

    def steps(self) -> dict[int, bool]:
        """Whether each step that has files is published, from the oldest on."""
        steps: dict[int, bool] = {}
        for name in self.store.files(_FOLDER):
            if match := re.fullmatch(r"step_(\d{8,})/(.*)", name):
                step = int(match[1])
                steps[step] = steps.get(step, False) or match[2] == manifest.NAME
        return dict(sorted(steps.items()))

    def published(self) -> list[int]:
        return [step for step, is_published in self.steps().items() if is_published]

    def upload_files(self, step: int, folder: Path) -> None:
        """All that `folder` has of the checkpoint, but for the manifest."""
        for file in sorted(folder.rglob("*")):
            if file.is_file() and file != folder / manifest.NAME:
                self.store.upload(file, _name(step, file.relative_to(folder).as_posix()))

    def publish(self, step: int, folder: Path) -> None:
        self.store.upload(folder / manifest.NAME, _name(step, manifest.NAME))

    def withdraw(self, step: int) -> None:
        self.store.remove_file(_name(step, manifest.NAME))

    def remove_all_but(self, kept: Collection[int]) -> None:
        """Also what is left of uploads that were cut short."""
        for step in self.steps().keys() - kept:
            self.withdraw(step)
            self.store.remove_folder(f"{_FOLDER}/{step_name(step)}")

    def download_manifest(self, step: int, folder: Path) -> None:
        self.store.download(_name(step, manifest.NAME), folder / manifest.NAME)

    def download(self, step: int, folder: Path) -> None:
        """`folder` appears whole or not at all. Loading it checks its digests."""
        partial = folder.with_name(f".{folder.name}.download")
        with file_errors(f"cannot download into {folder.parent}"):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            for name in self.store.files(f"{_FOLDER}/{step_name(step)}"):
                self.store.download(_name(step, name), partial / name)
            fsync(partial)
            partial.rename(folder)


def _name(step: int, file: str) -> str:
    return f"{_FOLDER}/{step_name(step)}/{file}"
