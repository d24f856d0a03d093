"""When a run is evaluated, on which rows, and when its scores end it."""

from shardwright.conf.schema import Train
from shardwright.errors import ShardwrightError
from shardwright.trainer.checkpoint.train_state import TrainState
from shardwright.trainer.tasks.protocol import Scores
from shardwright.trainer.tasks.spec import TaskSpec
from shardwright.trainer.trainer import Split, Trainer

_STOP_CHECKS = 20  # evaluations in a run that may stop early, but has no train.eval_every


class Evaluations:
    """Those of a run of `steps`: on the validation rows if the task has any, else on the held-out.

    Scores are recorded in `state`.
    """

    def __init__(self, trainer: Trainer, state: TrainState, steps: int) -> None:
        self._trainer = trainer
        self._state = state
        self._steps = steps
        self.validates = trainer.validation_rows is not None
        self.split: Split = "validation" if self.validates else "eval"
        self._rows = trainer.validation_rows if self.validates else trainer.eval_rows

    @property
    def run_is_done(self) -> bool:
        """Whether it has taken all its steps, reached its target, or run out of patience."""
        state = self._state
        return (
            state.step >= self._steps or state.reached_seconds is not None or self.out_of_patience
        )

    @property
    def out_of_patience(self) -> bool:
        patience = self._trainer.config.patience
        return patience is not None and self._state.evaluations_since_best >= patience

    @property
    def is_due(self) -> bool:
        """After the step that the state has just counted."""
        return bool(self._rows) and (self._state.step % self._interval == 0 or self.run_is_done)

    @property
    def _interval(self) -> int:
        train = self._trainer.config
        if train.eval_every:
            return train.eval_every
        if self.validates:
            return self._trainer.sampler.steps_per_epoch
        if train.target is None and train.patience is None:
            return self._steps
        return max(1, self._steps // _STOP_CHECKS)

    def record(self, scores: Scores) -> None:
        """Keep track of the best score, and of the target."""
        task = self._trainer.task
        score = scores[task.target_metric]
        if isinstance(score, float):
            target = self._trainer.config.target
            self._state.record_score(score, target, higher_is_better=task.higher_is_better)


def check_stopping_rules(train: Train, spec: TaskSpec) -> None:
    """Patience is a default of tasks that validate, so there an empty split only turns it off."""
    if spec.validation_rows is None:
        for key in ("target", "patience"):
            if getattr(train, key) is not None and not spec.eval_rows:
                raise ShardwrightError(
                    f"train.{key} needs rows to evaluate on: see data.eval_fraction"
                )
    elif train.target is not None and not spec.validation_rows:
        raise ShardwrightError("train.target needs validation rows: see data.validation_users")
