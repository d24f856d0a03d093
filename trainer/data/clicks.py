"""What click models read, whatever its source."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwright.planner.job import Dynamic
from shardwright.trainer.data.hashing import Integers


@dataclass(frozen=True)
class IdFeature:
    name: str
    rows: int  # of its table
    ids_per_sample: float
    table: str | None = None  # where that is not named after the feature
    dynamic: Dynamic | None = None

    @property
    def table_name(self) -> str:
        return self.table or self.name


@dataclass(frozen=True)
class ClickShape:
    """Rows count from 0; the evaluation rows follow the training rows."""

    features: tuple[IdFeature, ...]
    numeric: int
    train_rows: int
    eval_rows: int
    positive_rate: float  # in the training rows
    resident_bytes: int  # that reading keeps in a rank's memory

    @property
    def tables(self) -> dict[str, list[IdFeature]]:
        """The features that read each table."""
        tables: dict[str, list[IdFeature]] = {}
        for feature in self.features:
            tables.setdefault(feature.table_name, []).append(feature)
        return tables


class ClickRows(NamedTuple):
    labels: NDArray[np.float32]  # [rows]
    numeric: NDArray[np.float32]  # [rows, numeric]
    ids: Integers  # feature after feature
    lengths: Integers  # [features, rows]
    weights: NDArray[np.float32] | None = None  # [rows], with a mean of 1 over the training rows


class ClickData(Protocol):
    shape: ClickShape

    def take(self, rows: Integers) -> ClickRows: ...


def held_out(rows: int, fraction: float) -> int:
    """How many of the last rows go to evaluation. At least one row is left to train on."""
    return min(round(rows * fraction), rows - 1)
