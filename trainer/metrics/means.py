"""The metrics that follow from sums over rows."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.metrics.protocol import Scored, ratio


def sigmoid(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    probabilities: NDArray[np.float64] = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
    return probabilities


class LogLoss:
    """The log loss of a binary label's logits, and two scores relative to the label's rate.

    `normalised_entropy` is the loss over that of always predicting the rate. `calibration` is the
    mean prediction over the rate.
    """

    def __init__(self) -> None:
        self._sums = np.zeros(4)

    def update(self, rows: Scored) -> None:
        logits = rows.outputs.astype(np.float64)
        losses = np.logaddexp(0, np.where(rows.labels > 0, -logits, logits))
        terms = np.stack([rows.labels, 1 - rows.labels, sigmoid(logits), losses])
        self._sums += (terms * rows.exact_weights).sum(1)

    def compute(self, comm: Communicator) -> dict[str, Any]:
        positives, negatives, predicted, loss = comm.all_reduce_floats(self._sums.tolist())
        total = positives + negatives
        loss_of_rate = -sum(
            part * math.log(part / total) for part in (positives, negatives) if part
        )
        return {
            "loss": ratio(loss, total),
            "normalised_entropy": ratio(loss, loss_of_rate),
            "calibration": ratio(predicted, positives),
        }


class Errors:
    """The errors of a number, which the model gives in deviations from its mean.

    `loss` is the mean squared error in those units. `rmse` and `mae` are in the label's own.
    """

    def __init__(self, mean: float, deviation: float) -> None:
        self._mean = mean
        self._deviation = deviation
        self._sums = np.zeros(3)

    def update(self, rows: Scored) -> None:
        errors = self._mean + self._deviation * rows.outputs.astype(np.float64) - rows.labels
        terms = np.stack([np.ones(len(errors)), errors**2, np.abs(errors)])
        self._sums += (terms * rows.exact_weights).sum(1)

    def compute(self, comm: Communicator) -> dict[str, Any]:
        total, squared, absolute = comm.all_reduce_floats(self._sums.tolist())
        return {
            "loss": ratio(squared / self._deviation**2, total),
            "rmse": math.sqrt(squared / total) if total else None,
            "mae": ratio(absolute, total),
        }
