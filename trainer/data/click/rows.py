"""What click models read, whatever its source."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwright.planner.specs.job import Dynamic
from shardwright.trainer.randomness import Integers


@dataclass(frozen=True)
class Label:
    name: str
    kind: Literal["binary", "number"]
    mean: float  # over the training rows that have it; for a binary label, the rate of 1
    deviation: float = 1.0  # likewise, and never 0; 1 for a binary label


@dataclass(frozen=True)
class IdFeature:
    name: str
    rows: int  # of its table
    ids_per_sample: float
    table: str | None = None  # where that is not named after the feature
    dynamic: Dynamic | None = None
    weighted: bool = False  # each id comes with a weight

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
    labels: tuple[Label, ...]  # at least one, also for rows that are only to be scored
    resident_bytes: int  # that shuffled reading keeps in a rank's memory, at most
    grouped: bool = False  # the rows have `groups`

    @property
    def tables(self) -> dict[str, list[IdFeature]]:
        """The features that read each table."""
        tables: dict[str, list[IdFeature]] = {}
        for feature in self.features:
            tables.setdefault(feature.table_name, []).append(feature)
        return tables


class ClickRows(NamedTuple):
    labels: NDArray[np.float32]  # [rows, labels], in the file's units, and NaN where missing
    numeric: NDArray[np.float32]  # [rows, numeric]
    ids: Integers  # [lengths.sum()], feature after feature
    lengths: Integers  # [features, rows]
    weights: NDArray[np.float32] | None = None  # [rows], with a mean of 1 over the training rows
    # Beside `ids`, if any feature is weighted. The ids of the other features have 1.
    id_weights: NDArray[np.float32] | None = None
    groups: Integers | None = None  # [rows], a 64-bit key of the value in data.group

    def split(self, sizes: Iterable[int]) -> Iterator["ClickRows"]:
        """Consecutive batches, with as many rows as `sizes` says."""
        features, rows = self.lengths.shape
        row_edges = [0, *accumulate(sizes)]
        offsets = np.concatenate([[0], self.lengths.cumsum()])
        # [batches + 1, features]: where each batch's ids of each feature start in `ids`
        id_edges = offsets[np.add.outer(row_edges, np.arange(features) * rows)].tolist()
        for batch, (starts, stops) in enumerate(pairwise(id_edges)):
            span = slice(row_edges[batch], row_edges[batch + 1])
            parts = list(map(slice, starts, stops))
            id_weights = None
            if self.id_weights is not None:
                id_weights = np.concatenate([self.id_weights[part] for part in parts])
            yield ClickRows(
                labels=self.labels[span],
                numeric=self.numeric[span],
                ids=np.concatenate([self.ids[part] for part in parts]),
                lengths=self.lengths[:, span].copy(),
                weights=None if self.weights is None else self.weights[span],
                id_weights=id_weights,
                groups=None if self.groups is None else self.groups[span],
            )


class ClickData(Protocol):
    shape: ClickShape

    def take(self, rows: Integers, epochs: Integers | int | None = None) -> ClickRows:
        """The rows numbered `rows` [rows]. Training gives their `epochs`: see hiding.py."""


def held_out(rows: int, fraction: float) -> int:
    """How many of the last rows go to evaluation. At least one row is left to train on."""
    return min(round(rows * fraction), rows - 1)
