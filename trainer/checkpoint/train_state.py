"""A run's progress and its best score. A checkpoint stores it by field name, under "position"."""

from dataclasses import dataclass
from typing import Any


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
    scores_before: dict[str, Any] | None = None  # of the new rows, by the run that this continues
    finished: bool = False  # no step is left to take

    def record_score(self, score: float, target: float | None, *, higher_is_better: bool) -> None:
        """Count an evaluation of the present step: is it the best, and does it reach `target`?"""
        sign = 1 if higher_is_better else -1
        self.evaluations_since_best += 1
        if self.best_score is None or sign * score > sign * self.best_score:
            self.best_step = self.step
            self.best_score = score
            self.evaluations_since_best = 0
        if target is not None and sign * score >= sign * target:
            self.reached_seconds = self.seconds
