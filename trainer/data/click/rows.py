"""What click models read, whatever its source."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwright.planner.specs.job import Dynamic
from shardwright.trainer.randomness import Integers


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
    resident_bytes: int  # that shuffled reading keeps in a rank's memory, at most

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
    ids: Integers  # [lengths.sum()], feature after feature
    lengths: Integers  # [features, rows]
    weights: NDArray[np.float32] | None = None  # [rows], with a mean of 1 over the training rows

    def split(self, sizes: Iterable[int]) -> Iterator["ClickRows"]:
        """Consecutive batches, with as many rows as `sizes` says."""
        features, rows = self.lengths.shape
        row_edges = [0, *accumulate(sizes)]
        offsets = np.concatenate([[0], self.lengths.cumsum()])
        # [batches + 1, features]: where each batch's ids of each feature start in `ids`
        id_edges = offsets[np.add.outer(row_edges, np.arange(features) * rows)].tolist()
        for batch, (starts, stops) in enumerate(pairwise(id_edges)):
            span = slice(row_edges[batch], row_edges[batch + 1])
            ids = np.concatenate(
                [self.ids[start:stop] for start, stop in zip(starts, stops, strict=True)]
            )
            weights = None if self.weights is None else self.weights[span]
            yield ClickRows(
                self.labels[span], self.numeric[span], ids, self.lengths[:, span].copy(), weights
            )


class ClickData(Protocol):
    shape: ClickShape

    def take(self, rows: Integers) -> ClickRows: ...


def held_out(rows: int, fraction: float) -> int:
    """How many of the last rows go to evaluation. At least one row is left to train on."""
    return min(round(rows * fraction), rows - 1)
