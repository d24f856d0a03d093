"""A run's checkpoints: when they are saved, which are kept, and which one a run resumes from."""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.conf.schema import Config
from shardwright.conf.stored import to_fields
from shardwright.errors import (
    DamagedCheckpointError,
    ShardwrightError,
    later_release_error,
    listing,
)
from shardwright.file_io import file_errors
from shardwright.sharding.checkpoint.loading import load
from shardwright.sharding.checkpoint.saving import Saving
from shardwright.sharding.state_dict import table_parameters
from shardwright.trainer.checkpoint import resume_checks
from shardwright.trainer.checkpoint.mirror import Mirror, keep_all
from shardwright.trainer.checkpoint.saved_runs import run_metadata, saved_steps, step_folder
from shardwright.trainer.checkpoint.train_state import TrainState
from shardwright.trainer.data.sampler import LATEST_ORDER, WINDOW_ORDER
from shardwright.trainer.tasks.spec import TaskSpec
from shardwright.trainer.trainer import Trainer


class _PendingSave(NamedTuple):
    saving: Saving
    best_step: int | None  # as it was when the save began


class Checkpoints:
    """Saves and resumes a run. Every method is collective.

    A save is pending from `save` until `advance` or `finish`, and at most one is. It is `busy`
    while this rank is still writing or uploading it.
    `assets` are the files that rank 0 puts in each checkpoint.
    """

    def __init__(
        self,
        config: Config,
        run_dir: Path,
        trainer: Trainer,
        spec: TaskSpec,
        assets: Sequence[Path],
        mirror: Mirror | None = None,
    ) -> None:
        self._mirror = mirror
        self._leaders = mirror.leaders if mirror else [0]
        self._assets = assets
        self._config = config
        self._run_dir = run_dir
        self._trainer = trainer
        self._spec = spec
        self._comm = trainer.comm
        self._pending: _PendingSave | None = None
        self._last_step: int | None = None  # the step that was last saved or loaded
        self._best_step: int | None = None  # as the last complete save had it

    @property
    def busy(self) -> bool:
        is_writing = self._pending is not None and self._pending.saving.busy
        return is_writing or (self._mirror is not None and self._mirror.busy)

    def resume(self) -> TrainState | None:
        """Load the newest whole checkpoint. Damaged ones are set aside if an older one loads."""
        damaged: dict[int, ShardwrightError] = {}
        for step in self._resumable_steps():
            try:
                train_state = self._load(step_folder(self._run_dir, step))
            except DamagedCheckpointError as error:
                damaged[step] = error
                continue
            for damaged_step, damage in damaged.items():
                if self._comm.rank == 0:
                    print(f"warning: {damage}. Going on from step {step:,}.", file=sys.stderr)
                if damaged_step != step:
                    self._set_aside(damaged_step)
                    if self._mirror:
                        self._mirror.withdraw(damaged_step)
            self._last_step = step
            self._best_step = train_state.best_step
            self._start_mirroring()
            return train_state
        if damaged:
            newest_error = next(iter(damaged.values()))
            raise ShardwrightError(
                f"{newest_error}, and no older one is whole. Restore it from a copy, or start "
                "over in a new run_dir."
            )
        return None

    def _resumable_steps(self) -> Iterator[int]:
        """From the newest on, each once it is in the run's folder.

        The caller goes on only after damage, so a step comes again if the mirror has a copy.
        """
        mirror = self._mirror
        local = self._local_steps()
        if mirror:
            mirror.check_same_run(self._config, self._spec)
        if mirror and mirror.shares_no_folder and set(local) - set(mirror.published):
            with self._comm.raising_on_all_ranks():  # the other hosts need what rank 0 has
                if self._comm.rank == 0:
                    newest = step_folder(self._run_dir, local[-1])
                    resume_checks.check_same_run(newest, self._config, self._spec, self._run_dir)
            mirror.start(kept=keep_all)
            mirror.wait()
            mirror.raise_if_behind()
        for step in sorted({*local, *(mirror.published if mirror else ())}, reverse=True):
            if mirror:
                mirror.download(step)
            yield step
            if mirror and step in local and step in mirror.published:
                self._set_aside(step)
                mirror.download(step)
                yield step

    def _local_steps(self) -> list[int]:
        """Those in rank 0's folder."""
        steps: list[int] = self._comm.all_gather_json(list(saved_steps(self._run_dir)))[0]
        return steps

    def _set_aside(self, step: int) -> None:
        """Rename a damaged checkpoint, so that it is not tried again."""
        path = step_folder(self._run_dir, step)
        with self._comm.raising_on_all_ranks():
            if self._comm.rank in self._leaders:
                shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
                with file_errors(f"cannot rename {path}", "Move it away to go on."):
                    path.rename(path.with_suffix(".damaged"))

    def _load(self, path: Path) -> TrainState:
        with self._comm.raising_on_all_ranks():
            metadata = run_metadata(path)
            resume_checks.check_same_run(path, self._config, self._spec, self._run_dir)
        row_order = metadata.get("row_order", WINDOW_ORDER)
        if row_order > LATEST_ORDER:
            raise later_release_error(path)
        trainer = self._trainer
        self._load_state(path, metadata)
        train_state = TrainState(**metadata["position"])
        if metadata["config"]["train"]["target"] != self._config.train.target:
            train_state.reached_seconds = None
        if metadata["config"]["train"].get("label_weights", {}) != self._config.train.label_weights:
            train_state.best_score = None  # it may be a loss, which is now another sum
            train_state.evaluations_since_best = 0
        trainer.scheduler.go_to(train_state.step)
        trainer.sampler = replace(trainer.sampler, order=row_order)
        return train_state

    def continue_from(self, path: Path) -> None:
        """Take another run's weights and optimizer state. Tables may have more rows here."""
        with self._comm.raising_on_all_ranks():
            metadata = run_metadata(path)
            resume_checks.check_same_optimizers(path, self._config, self._spec)
        self._load_state(path, metadata, growing=True)

    def _load_state(self, path: Path, metadata: dict[str, Any], *, growing: bool = False) -> None:
        trainer = self._trainer
        # Rates and the like follow the config, which may have been changed on purpose.
        group_settings = [
            {key: value for key, value in group.items() if key != "params"}
            for group in trainer.optimizer.param_groups
        ]
        state: dict[str, Any] = {"model": trainer.model, "optimizer": trainer.optimizer}
        if trainer.scaler.is_enabled() and metadata["config"]["train"]["precision"] == "fp16":
            state["scaler"] = trainer.scaler
        load(path, state, self._comm, growing=growing)
        for group, settings in zip(trainer.optimizer.param_groups, group_settings, strict=True):
            group.update(settings)

    def load_best_weights(self, train_state: TrainState) -> int:
        """If that step was saved. Returns the step whose weights the model then has."""
        best_step = train_state.best_step
        if best_step is None or best_step == train_state.step:
            return train_state.step
        if self._mirror:
            self._mirror.download(best_step)
        if best_step not in self._local_steps():
            return train_state.step
        load(step_folder(self._run_dir, best_step), {"model": self._trainer.model}, self._comm)
        return best_step

    def warn_if_not_in_background(self) -> None:
        tables = (parameter.table for parameter in table_parameters(self._trainer.model).values())
        names = [f"'{table.name}'" for table in tables if table.remapped]
        if names and self._config.checkpoint.background and self._comm.rank == 0:
            print(
                "warning: checkpoint.background is off, and training waits for each save: a "
                f"dynamic or cached table cannot be copied ({listing(names)})",
                file=sys.stderr,
            )

    def save(self, train_state: TrainState) -> None:
        if not self._config.checkpoint.keep or train_state.step == self._last_step:
            return
        self._complete_save()
        trainer = self._trainer
        background = self._config.checkpoint.background
        metadata = {
            "position": asdict(train_state),
            "row_order": trainer.sampler.order,
            "config": to_fields(self._config),
            "data": self._spec.digest,
            "eval_rows": self._spec.eval_rows,
            "validation_rows": self._spec.validation_rows,
        }
        state = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scaler": trainer.scaler,
            "run": json.dumps(metadata),
        }
        path = step_folder(self._run_dir, train_state.step)
        if self._mirror:
            path = self._mirror.folder_for(train_state.step)
        saving = Saving(
            path, state, self._comm, self._assets, background=background, leaders=self._leaders
        )
        self._pending = _PendingSave(saving, train_state.best_step)
        self._last_step = train_state.step
        if not background:
            self._complete_save()

    def advance(self) -> None:
        """For when no rank is `busy`: complete the pending save, or move its upload on."""
        if self._pending:
            self._complete_save()
        elif self._mirror:
            self._mirror.advance()

    def finish(self) -> None:
        """Wait until the last save is complete, and in the mirror."""
        self._complete_save()
        if self._mirror:
            self._mirror.wait()
            self._remove_old()  # a checkpoint is spared while it is being uploaded
            self._mirror.raise_if_behind()

    def download_final(self, train_state: TrainState) -> None:
        """At the end of a run, give rank 0's folder the last and the best, if it lacks them."""
        if self._mirror:
            for step in (train_state.best_step, train_state.step):
                if step is not None:
                    self._mirror.download(step, to_all=False)

    def _complete_save(self) -> None:
        """Only then are old checkpoints removed."""
        pending = self._pending
        if pending is None:
            return
        self._pending = None
        pending.saving.finish()
        self._best_step = pending.best_step
        self._remove_old()
        self._start_mirroring()

    def _start_mirroring(self) -> None:
        if self._mirror:
            self._mirror.start(partial(self._kept, self._best_step))

    def _kept(self, best_step: int | None, steps: list[int]) -> set[int]:
        """The newest `checkpoint.keep`, the best, and the initial one if it was asked for."""
        settings = self._config.checkpoint
        others = (best_step, 0 if settings.initial else None)
        return {*steps[-settings.keep :], *(step for step in steps if step in others)}

    def _remove_old(self) -> None:
        if self._comm.rank not in self._leaders:
            return
        paths = saved_steps(self._run_dir)
        kept = self._kept(self._best_step, list(paths))
        if self._mirror:
            kept.update(self._mirror.uploading_steps)
        for step, path in paths.items():
            if step not in kept:
                with file_errors(f"cannot remove {path}", "The new checkpoint is saved."):
                    path.rename(path.with_name(f".{path.name}.removed"))  # invisible at once
        for leftover in (self._run_dir / "checkpoints").glob(".step_*"):
            shutil.rmtree(leftover, ignore_errors=True)
