"""What is learnt from the training rows of all pieces: counts, buckets and scaling."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.trainer.data.click.encode.parsing import SKETCH_KEYS
from shardwright.trainer.data.prepare.arrays import SavedArrays

_VALUES_FOR_QUANTILES = 2**20


@dataclass(frozen=True)
class PieceSpan:
    """Where a piece's rows lie among all rows, and the scratch file of its arrays."""

    task: str
    path: Path
    start: int
    rows: int
    train_rows: int  # so many of its first rows are for training
    bag_start: int  # ids of multi-valued features before it
    timed: bool = False  # its rows are in the order of data.time, and are to be merged by that


def train_ids(span: PieceSpan, piece: SavedArrays, feature: int, multi_valued: bool) -> int:
    """How many of a feature's ids belong to training rows."""
    if multi_valued:
        return int(piece[f"lengths_{feature}"][: span.train_rows].sum())
    return span.train_rows


def train_counts(
    span: PieceSpan, piece: SavedArrays, feature: int, multi_valued: bool
) -> NDArray[Any]:
    """How often each of a feature's keys occurs in the piece's training rows."""
    if span.train_rows == span.rows:
        return np.asarray(piece[f"counts_{feature}"])
    order = piece[f"order_{feature}"]
    codes = piece[f"ids_{feature}"][: train_ids(span, piece, feature, multi_valued)]
    counts: NDArray[Any] = np.bincount(codes, minlength=len(order))[order]
    return counts


def row_counts(
    spans: Sequence[PieceSpan], features: dict[int, bool], index: Mapping[str, NDArray[Any]]
) -> NDArray[np.int64]:
    """How often the training rows read each row of a vocabulary's table, given its `index`."""
    counts = np.zeros(len(index["rows"]), np.int64)
    for span in spans:
        piece = SavedArrays(span.path)
        for feature, multi_valued in features.items():
            rows = rows_of(piece[f"keys_{feature}"], index["keys"], index["rows"])
            counts[rows] += train_counts(span, piece, feature, multi_valued)  # only 0 may recur
    return counts


def rows_of(keys: NDArray[Any], known_keys: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """Each key's entry in `rows`, or 0. `known_keys` rise, and end with the largest there is."""
    positions = known_keys.searchsorted(keys)
    return np.where(known_keys[positions] == keys, rows[positions], 0)


def merge_sketches(first: NDArray[np.uint64], second: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The `SKETCH_KEYS` smallest distinct keys of both, in ascending order."""
    keys = np.sort(np.concatenate([first, second]))
    return np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))[:SKETCH_KEYS]


def distinct(spans: Sequence[PieceSpan], features: Sequence[int]) -> int:
    """How many ids these features have: exactly if few, else within about 2%."""
    smallest = np.empty(0, np.uint64)
    for span in spans:
        piece = SavedArrays(span.path)
        for feature in features:
            keys = piece[f"keys_{feature}"][:SKETCH_KEYS]
            if len(smallest) == SKETCH_KEYS:
                keys = keys[keys < smallest[-1]]
            smallest = merge_sketches(smallest, keys)
    if len(smallest) < SKETCH_KEYS:
        return len(smallest)
    return round((SKETCH_KEYS - 1) * 2**64 / int(smallest[-1]))


def bucket_edges(spans: Sequence[PieceSpan], feature: int, count: int) -> list[float]:
    """Quantiles, from evenly spaced training rows. Ties leave fewer than were asked for."""
    stride = math.ceil(sum(span.train_rows for span in spans) / _VALUES_FOR_QUANTILES)
    samples = []
    for span in spans:
        numbers = SavedArrays(span.path)[f"ids_{feature}"]
        first = -span.start % stride  # keeps the spacing even from one piece to the next
        samples.append(numbers[first : span.train_rows : stride].copy())
    sample = np.concatenate(samples)
    known = sample[~np.isnan(sample)]
    if not len(known):
        return []
    quantiles = np.unique(np.quantile(known, np.arange(1, count) / count, method="lower"))
    # A bucket starts at the next value above a quantile, if there is one.
    ordered = np.sort(known)
    edges = np.concatenate([ordered, [np.inf]])[ordered.searchsorted(quantiles, "right")]
    return [float(edge) for edge in edges[np.isfinite(edges)]]


def scaling(spans: Sequence[PieceSpan], columns: int) -> dict[str, Any]:
    """Each numeric column's mean and deviation, and which columns are missing in any row."""
    count, mean, squares = np.zeros((3, columns))
    for span in spans:
        numbers = SavedArrays(span.path)["numeric"].reshape(span.rows, columns)[: span.train_rows]
        numbers = numbers.T.astype(np.float64, order="C")  # [columns, rows]
        missing = np.isnan(numbers)
        piece_count = numbers.shape[1] - np.count_nonzero(missing, 1)
        numbers[missing] = 0
        piece_mean = numbers.sum(1) / np.maximum(piece_count, 1)
        numbers -= piece_mean[:, None]
        numbers[missing] = 0
        # Merge the piece's mean and squared deviations into the running ones (Chan's method).
        piece_weight = piece_count / np.maximum(count + piece_count, 1)
        squares += (
            np.einsum("ij,ij->i", numbers, numbers)
            + (piece_mean - mean) ** 2 * count * piece_weight
        )
        mean += (piece_mean - mean) * piece_weight
        count += piece_count
    deviation = np.sqrt(squares / np.maximum(count, 1))
    return {
        "mean": mean.tolist(),
        "deviation": np.where(deviation > 1e-9 * abs(mean), deviation, 1).tolist(),
        "flagged": np.flatnonzero(count < sum(span.train_rows for span in spans)).tolist(),
    }
