"""What click models read, whatever its source."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwright.trainer.data.hashing import Integers


@dataclass(frozen=True)
class IdFeature:
    name: str
    rows: int
    ids_per_sample: float


@dataclass(frozen=True)
class ClickShape:
    """Rows count from 0; the evaluation rows follow the training rows."""

    features: tuple[IdFeature, ...]
    numeric: int
    train_rows: int
    eval_rows: int
    positive_rate: float  # in the training rows
    resident_bytes: int  # that reading an epoch maps into a rank


class ClickRows(NamedTuple):
    labels: NDArray[np.float32]  # [rows]
    numeric: NDArray[np.float32]  # [rows, numeric]
    ids: Integers  # feature after feature
    lengths: Integers  # [features, rows]


class ClickData(Protocol):
    shape: ClickShape

    def take(self, rows: Integers) -> ClickRows: ...


def held_out(rows: int, fraction: float) -> int:
    """How many of the last rows go to evaluation. At least one row is left to train on."""
    return min(round(rows * fraction), rows - 1)
