"""The validation split: the last of the training rows, which under data.time are the latest.

A trial's data is prepared as if those rows were held out too, so that no vocabulary, bucket or
scale is learnt from them. The trial then stops scoring where the rows that are held out begin.
"""

import contextlib
import hashlib
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from shardwright.conf.data_schema import ClickFiles, FileData
from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError, counted
from shardwright.file_io import file_errors
from shardwright.trainer.cache_entries import cache_folder, hold
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.data.click.prepared import order_for
from shardwright.trainer.data.formats.folders import find_tables
from shardwright.trainer.remote.downloads import with_local_data
from shardwright.trainer.tasks.spec import TaskSpec

_FEWEST_ROWS = 20


@dataclass(frozen=True)
class TrialRows:
    train_rows: int  # of the final run: those of a trial, and then the validation rows
    validation_rows: int
    eval_fraction: float  # that holds out all but a trial's training rows
    path: str | None  # the training files alone, if data.path has others too
    scratch: Path  # in the cache: the data of each treatment of the features that has been tried

    @property
    def growth(self) -> float:
        """Of the training rows, from a trial to the final run."""
        return self.train_rows / (self.train_rows - self.validation_rows)

    def describe(self) -> str:
        return (
            f"Each trains on {self.train_rows - self.validation_rows:,} rows, and is scored on the "
            f"next {self.validation_rows:,}."
        )

    def load(self, config: Config) -> tuple[Config, TaskSpec]:
        """What a trial of this config trains on and is scored on."""
        data = replace(config.data, eval_fraction=self.eval_fraction)
        if isinstance(data, FileData):
            data = replace(
                data, path=self.path or data.path, eval_path=None, cache_dir=str(self.scratch)
            )
        config = replace(config, data=data, run_dir=None)
        spec = load_task_spec(config, quiet=True)
        rows = self.train_rows - spec.train_rows
        if not 0 < rows <= spec.eval_rows:
            raise ShardwrightError("the data has changed during the search")
        return config, replace(spec, eval_rows=rows)

    def remove_files(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)


@dataclass(frozen=True)
class TasksOwnSplit:
    """For a task whose data has validation rows already."""

    validation_rows: int
    growth = 1.0

    def describe(self) -> str:
        return f"Each is scored on the {self.validation_rows:,} validation rows."

    def load(self, config: Config) -> tuple[Config, TaskSpec]:
        config = replace(config, run_dir=None)
        return config, load_task_spec(config, quiet=True)

    def remove_files(self) -> None:
        """It has none."""


AnySplit = TrialRows | TasksOwnSplit


def count_validation_rows(train_rows: int) -> int:
    """A fifth of small data, a tenth of large, and no more than a comparison needs."""
    return min(train_rows // 5, max(10_000, train_rows // 10), 200_000)


def cut(config: Config, spec: TaskSpec, run: Path) -> AnySplit:
    """The split of the search in the folder `run`, whose final run has the data of `spec`."""
    if spec.validation_rows == 0:
        raise ShardwrightError("`tune` needs validation rows: see data.validation_users")
    if spec.validation_rows:
        return TasksOwnSplit(spec.validation_rows)
    cache = cache_folder(getattr(config.data, "cache_dir", None))
    scratch = cache / f"tuning-{hashlib.sha256(bytes(run.resolve())).hexdigest()[:16]}"
    hold(scratch, f"the search in {run}")
    config = with_local_data(config)
    rows = spec.train_rows
    if rows < _FEWEST_ROWS:
        raise ShardwrightError(f"{counted(rows, 'training row')} are too few to tune on")
    validation_rows = count_validation_rows(rows)
    has_eval_files = isinstance(config.data, FileData) and config.data.eval_path
    others = 0 if has_eval_files else spec.eval_rows
    path = None
    if has_eval_files and isinstance(config.data, ClickFiles):
        path = _without_eval_files(config.data, scratch / "training_files")
    return TrialRows(
        rows, validation_rows, (validation_rows + others) / (rows + others), path, scratch
    )


def _without_eval_files(data: ClickFiles, links: Path) -> str | None:
    """If data.path also covers data.eval_path's files, a folder of links to the others."""
    request, files = order_for(data, None)
    training = [file.absolute() for file in files[: request["train_files"]]]
    held_out = {file.resolve() for file in files[request["train_files"] :]}
    if held_out.isdisjoint(file.resolve() for file in find_tables(data.path, "data.path")):
        return None
    if any(file.resolve() in held_out for file in training):
        raise ShardwrightError(
            "data.eval_path names the training files, so a search would read the held-out rows"
        )
    root = Path(os.path.commonpath([file.absolute().parent for file in files]))
    while "=" in root.name:  # a folder such as country=DE gives a column
        root = root.parent
    with file_errors(f"data.cache_dir: cannot write {links}"):
        for file in training:
            link = links / file.relative_to(root)
            link.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # another rank, or an earlier start, made it
                link.symlink_to(file)
    return str(links.absolute())
