"""A run's checkpoints: when they are saved, which are kept, and which one a run resumes from."""

import json
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.conf.compose import to_fields
from shardwright.conf.schema import Config
from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.file_io import file_errors
from shardwright.sharding.checkpoint.loading import load
from shardwright.sharding.checkpoint.saving import Saving
from shardwright.trainer.checkpoint import resume_checks
from shardwright.trainer.checkpoint.saved_runs import run_metadata, saved_steps, step_folder
from shardwright.trainer.data.sampler import LATEST_ORDER, WINDOW_ORDER
from shardwright.trainer.tasks.spec import TaskSpec
from shardwright.trainer.trainer import Trainer


@dataclass
class TrainState:
    """How far a run has come. Data order and dropout follow from the step."""

    step: int = 0
    samples: int = 0
    train_seconds: float = 0.0
    seconds: float = 0.0  # with evaluation and saving
    best_step: int | None = None
    best_score: float | None = None
    evaluations_since_best: int = 0
    reached_seconds: float | None = None  # when train.target was reached


class _PendingSave(NamedTuple):
    saving: Saving
    best_step: int | None  # as it was when the save began


class Checkpoints:
    """Saves and resumes a run. Every method is collective.

    A save is pending from `save` until `finish`, and at most one is. It is `busy` while this rank
    is still writing it. `assets` are the files that rank 0 puts in each checkpoint.
    """

    def __init__(
        self,
        config: Config,
        run_dir: Path,
        trainer: Trainer,
        spec: TaskSpec,
        assets: Sequence[Path],
    ) -> None:
        self._assets = assets
        self._config = config
        self._run_dir = run_dir
        self._trainer = trainer
        self._spec = spec
        self._comm = trainer.comm
        self._pending: _PendingSave | None = None
        self._last_step: int | None = None  # the step that was last saved or loaded

    @property
    def busy(self) -> bool:
        return self._pending is not None and self._pending.saving.busy

    def resume(self) -> TrainState | None:
        """Load the newest whole checkpoint. Damaged ones are set aside if an older one loads."""
        steps = self._comm.all_gather_json(list(saved_steps(self._run_dir)))[0]
        damaged: dict[Path, ShardwrightError] = {}
        for step in reversed(steps):
            path = step_folder(self._run_dir, step)
            try:
                train_state = self._load(path)
            except DamagedCheckpointError as error:
                damaged[path] = error
                continue
            if self._comm.rank == 0:
                _set_aside(damaged, resumed_step=step)
            self._last_step = step
            return train_state
        if damaged:
            newest_error = next(iter(damaged.values()))
            raise ShardwrightError(
                f"{newest_error}, and no older one is whole. Restore it from a copy, or start "
                "over in a new run_dir."
            )
        return None

    def _load(self, path: Path) -> TrainState:
        with self._comm.raising_on_all_ranks():
            metadata = run_metadata(path)
            resume_checks.check_same_run(path, self._config, self._spec, self._run_dir)
        row_order = metadata.get("row_order", WINDOW_ORDER)
        if row_order > LATEST_ORDER:
            raise ShardwrightError(f"{path} was written by a later release: upgrade Shardwright")
        trainer = self._trainer
        # Rates and the like follow the config, which may have been changed on purpose.
        group_settings = [
            {key: value for key, value in group.items() if key != "params"}
            for group in trainer.optimizer.param_groups
        ]
        state: dict[str, Any] = {"model": trainer.model, "optimizer": trainer.optimizer}
        if trainer.scaler.is_enabled() and metadata["config"]["train"]["precision"] == "fp16":
            state["scaler"] = trainer.scaler
        load(path, state, self._comm)
        train_state = TrainState(**metadata["position"])
        if metadata["config"]["train"]["target"] != self._config.train.target:
            train_state.reached_seconds = None
        if metadata["config"]["train"].get("label_weights", {}) != self._config.train.label_weights:
            train_state.best_score = None  # it may be a loss, which is now another sum
            train_state.evaluations_since_best = 0
        for group, settings in zip(trainer.optimizer.param_groups, group_settings, strict=True):
            group.update(settings)
        trainer.scheduler.go_to(train_state.step)
        trainer.sampler = replace(trainer.sampler, order=row_order)
        return train_state

    def load_best_weights(self, train_state: TrainState) -> int:
        """If that step was saved. Returns the step whose weights the model then has."""
        best_step = train_state.best_step
        if best_step is None or best_step == train_state.step:
            return train_state.step
        if best_step not in self._comm.all_gather_json(list(saved_steps(self._run_dir)))[0]:
            return train_state.step
        load(step_folder(self._run_dir, best_step), {"model": self._trainer.model}, self._comm)
        return best_step

    def save(self, train_state: TrainState) -> None:
        if not self._config.checkpoint.keep or train_state.step == self._last_step:
            return
        self.finish()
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
        saving = Saving(path, state, self._comm, self._assets, background=background)
        self._pending = _PendingSave(saving, train_state.best_step)
        self._last_step = train_state.step
        if not background:
            self.finish()

    def finish(self) -> None:
        """Complete a save that is under way, and only then remove old checkpoints."""
        pending = self._pending
        if pending is None:
            return
        self._pending = None
        pending.saving.finish()
        if self._comm.rank == 0:
            self._remove_old(pending.best_step)

    def _remove_old(self, best_step: int | None) -> None:
        """Keep the newest `checkpoint.keep`, the best, and the initial one if it was asked for."""
        settings = self._config.checkpoint
        oldest_first = list(saved_steps(self._run_dir).items())
        for step, path in oldest_first[: -settings.keep]:
            is_initial = step == 0 and settings.initial
            if step != best_step and not is_initial:
                with file_errors(f"cannot remove {path}", "The new checkpoint is saved."):
                    path.rename(path.with_name(f".{path.name}.removed"))  # invisible at once
        for leftover in (self._run_dir / "checkpoints").glob(".step_*"):
            shutil.rmtree(leftover, ignore_errors=True)


def _set_aside(damaged: dict[Path, ShardwrightError], resumed_step: int) -> None:
    """Warn of each damaged checkpoint, and rename it so that it is not tried again."""
    for path, error in damaged.items():
        print(f"warning: {error}. Going on from step {resumed_step:,}.", file=sys.stderr)
        shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
        with file_errors(f"cannot rename {path}", "Move it away to go on."):
            path.rename(path.with_suffix(".damaged"))
