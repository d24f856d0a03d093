"""A run's checkpoints: when they are saved, which are kept, and which one a run resumes from."""

import json
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.conf.compose import to_fields
from shardwright.conf.schema import Config
from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.trainer.checkpoint import resume_checks
from shardwright.trainer.checkpoint.saved_runs import run_metadata, saved_steps, step_folder
from shardwright.trainer.tasks.spec import TaskSpec
from shardwright.trainer.trainer import Trainer

if TYPE_CHECKING:  # loaded on first use, since torch.distributed.checkpoint takes a second
    from shardwright.sharding.checkpoint.saving import Saving


@dataclass
class TrainState:
    """How far a run has come. Data order and dropout follow from the step."""

    step: int = 0
    samples: int = 0
    train_seconds: float = 0.0
    seconds: float = 0.0  # with evaluation and saving
    best_step: int | None = None
    best_score: float | None = None
    reached_seconds: float | None = None  # when train.target was reached


class Checkpoints:
    """Every method is collective."""

    def __init__(self, config: Config, run: Path, trainer: Trainer, spec: TaskSpec) -> None:
        self._config, self._run, self._trainer, self._spec = config, run, trainer, spec
        self._comm = trainer.comm
        self._saving: tuple[Saving, int | None] | None = None
        self._last_step: int | None = None

    @property
    def busy(self) -> bool:
        return self._saving is not None and self._saving[0].busy

    def resume(self) -> TrainState | None:
        """Load the newest whole checkpoint. Damaged ones are set aside if an older one loads."""
        steps = self._comm.all_gather_json(list(saved_steps(self._run)))[0]
        damaged: dict[Path, ShardwrightError] = {}
        for step in reversed(steps):
            path = step_folder(self._run, step)
            try:
                position = self._load(path)
            except DamagedCheckpointError as error:
                damaged[path] = error
                continue
            for bad, damage in damaged.items() if self._comm.rank == 0 else ():
                print(f"warning: {damage}. Going on from step {step:,}.", file=sys.stderr)
                shutil.rmtree(bad.with_suffix(".damaged"), ignore_errors=True)
                bad.rename(bad.with_suffix(".damaged"))
            self._last_step = step
            return position
        if damaged:
            raise ShardwrightError(f"{next(iter(damaged.values()))}, and no older one is whole")
        return None

    def _load(self, path: Path) -> TrainState:
        from shardwright.sharding.checkpoint.loading import load

        with self._comm.raising_on_all_ranks():
            facts = run_metadata(path)
            resume_checks.check_same_run(path, self._config, self._spec, self._run)
        trainer = self._trainer
        # Rates and the like follow the config, which may have been changed on purpose.
        settings = [
            {k: v for k, v in g.items() if k != "params"} for g in trainer.optimizer.param_groups
        ]
        scaled = trainer.scaler.is_enabled() and facts["config"]["train"]["precision"] == "fp16"
        state: dict[str, Any] = {"model": trainer.model, "optimizer": trainer.optimizer}
        load(path, state | {"scaler": trainer.scaler} if scaled else state, self._comm)
        position = TrainState(**facts["position"])
        if facts["config"]["train"]["target"] != self._config.train.target:
            position.reached_seconds = None
        for group, own in zip(trainer.optimizer.param_groups, settings, strict=True):
            group.update(own)
        trainer.scheduler.go_to(position.step)
        return position

    def save(self, position: TrainState) -> None:
        if not self._config.checkpoint.keep or position.step == self._last_step:
            return
        from shardwright.sharding.checkpoint.saving import Saving

        self.finish()
        trainer, background = self._trainer, self._config.checkpoint.background
        facts = {
            "position": asdict(position),
            "config": to_fields(self._config),
            "data": self._spec.digest,
        }
        state = {name: getattr(trainer, name) for name in ("model", "optimizer", "scaler")}
        path = step_folder(self._run, position.step)
        saving = Saving(
            path,
            state | {"run": json.dumps(facts)},
            self._comm,
            self._spec.assets,
            background=background,
        )
        self._saving, self._last_step = (saving, position.best_step), position.step
        if not background:
            self.finish()

    def finish(self) -> None:
        """Complete a save that is under way, and only then remove old checkpoints."""
        if self._saving is None:
            return
        (saving, best), self._saving = self._saving, None
        saving.finish()
        if self._comm.rank == 0:
            for step, path in list(saved_steps(self._run).items())[: -self._config.checkpoint.keep]:
                if step != best and not (step == 0 and self._config.checkpoint.initial):
                    path.rename(path.with_name(f".{path.name}.removed"))  # invisible at once
            for leftover in (self._run / "checkpoints").glob(".step_*"):
                shutil.rmtree(leftover, ignore_errors=True)
