"""What a metric is given, and what it gives."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwright.sharding.comm.communicator import Communicator


class Scored(NamedTuple):
    """Rows that have one label and a weight above 0, in host memory. Each field is [rows]."""

    outputs: NDArray[np.float32]  # the model's
    labels: NDArray[np.float32]
    weights: NDArray[np.float32] | None = None  # None if all rows count alike
    groups: NDArray[np.int64] | None = None

    @property
    def exact_weights(self) -> NDArray[np.float64]:
        if self.weights is None:
            return np.ones(len(self.labels))
        return self.weights.astype(np.float64)


class Metric(Protocol):
    def update(self, rows: Scored) -> None: ...

    def compute(self, comm: Communicator) -> dict[str, Any]:
        """Its scores by name, with None for one that the rows leave undefined. Collective."""


def ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
