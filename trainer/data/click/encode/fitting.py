"""What is learnt from the training rows of all pieces: vocabularies, buckets and scaling."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwright.trainer.data.click.encode.parsing import SKETCH_KEYS
from shardwright.trainer.data.click.recipe import IdTable
from shardwright.trainer.data.prepare.arrays import SavedArrays, save_arrays
from shardwright.trainer.randomness import permute

KEYS_AT_ONCE = 2**22  # more are summed in groups, and those merged on disk

_VALUES_FOR_QUANTILES = 2**20


class Tally(NamedTuple):
    """How often ids occur. Each array is [ids], in the order of the keys."""

    keys: NDArray[Any]  # scrambled
    counts: NDArray[Any]
    first_seen: NDArray[Any]  # the id's first index in all pieces' words_K, laid end to end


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


def vocabulary(spans: Sequence[PieceSpan], features: dict[int, bool], table: IdTable) -> pa.Array:
    """The id of each row of the table from 1 on.

    `features` has the index of each feature that reads the table, and whether it is multi-valued.
    Ids rank by their count, and then by their first appearance. Under data.time, where a piece's
    rows are no run of the final order, they rank by their keys instead.
    """
    sources = [(span, feature) for span in spans if span.train_rows for feature in features]
    sizes = [len(SavedArrays(span.path)[f"keys_{feature}"]) for span, feature in sources]
    starts = np.cumsum([0, *sizes])

    def tally(span: PieceSpan, feature: int, start: int) -> Tally:
        piece = SavedArrays(span.path)
        counts = train_counts(span, piece, feature, features[feature]).astype(np.int64)
        places = piece[f"order_{feature}"] + np.int64(start)
        return Tally(piece[f"keys_{feature}"].copy(), counts, places)

    def group_tallies() -> Iterator[Tally]:
        """One sum for each group of consecutive sources with about `KEYS_AT_ONCE` keys."""
        for _, group in groupby(range(len(sources)), key=lambda n: starts[n] // KEYS_AT_ONCE):
            yield _summed([tally(*sources[n], start=int(starts[n])) for n in group])

    totals = group_tallies()
    if starts[-1] >= KEYS_AT_ONCE:
        totals = _merged(totals, spans[0].path.parent)
    by_key = spans[0].timed
    counts = first_seen = np.empty(0, np.int64)  # in the order of the keys, if `by_key`
    for total in totals:
        frequent = total.counts >= table.min_count
        counts = np.concatenate([counts, total.counts[frequent]])
        first_seen = np.concatenate([first_seen, total.first_seen[frequent]])
        if table.max_rows and len(counts) >= table.max_rows:
            ties = np.arange(len(counts)) if by_key else first_seen
            best = np.sort(np.lexsort((ties, -counts))[: table.max_rows - 1])
            counts = counts[best]
            first_seen = first_seen[best]
    order = np.argsort(np.argsort(first_seen)) if by_key else None
    first_seen.sort()
    by_source = np.split(first_seen, first_seen.searchsorted(starts[1:-1]))
    ids = [
        SavedArrays(span.path)[f"words_{feature}"].take(indices - start).cast(pa.large_string())
        for (span, feature), start, indices in zip(sources, starts, by_source, strict=False)
    ]
    if order is None:
        # Frequent ids appear first. Shuffled, they spread over the stripes of a row-wise table.
        order = permute(np.arange(len(first_seen)), len(first_seen), 0)
    return pa.concat_arrays(ids).take(order)


def _merged(runs: Iterable[Tally], scratch: Path) -> Iterator[Tally]:
    """The sum of sorted tallies, by way of files, in as many ranges of keys as tallies."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        paths = []
        for number, run in enumerate(runs):
            paths.append(Path(folder, str(number)))
            save_arrays(run._asdict(), paths[-1])
        for number in range(len(paths)):
            lowest = np.uint64(2**64 * number // len(paths))
            highest = np.uint64(2**64 * (number + 1) // len(paths) - 1)
            tallies = []
            for saved in map(SavedArrays, paths):
                start = saved["keys"].searchsorted(lowest)
                stop = saved["keys"].searchsorted(highest, "right")
                tallies.append(Tally(*(saved[name][start:stop].copy() for name in Tally._fields)))
            yield _summed(tallies)


def _summed(tallies: list[Tally]) -> Tally:
    """One tally in which each key occurs once."""
    keys, counts, first_seen = map(np.concatenate, zip(*tallies, strict=True))
    if not len(keys):
        return Tally(keys, counts, first_seen)
    order = np.argsort(keys)
    keys = keys[order]
    run_starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    return Tally(
        keys=keys[run_starts],
        counts=np.add.reduceat(counts[order], run_starts),
        first_seen=np.minimum.reduceat(first_seen[order], run_starts),
    )


def distinct(spans: Sequence[PieceSpan], features: Sequence[int]) -> int:
    """How many ids these features have: exactly if few, else within about 2%."""
    smallest = np.empty(0, np.uint64)
    for span in spans:
        piece = SavedArrays(span.path)
        for feature in features:
            keys = piece[f"keys_{feature}"][:SKETCH_KEYS]
            if len(smallest) == SKETCH_KEYS:
                keys = keys[keys < smallest[-1]]
            keys = np.sort(np.concatenate([smallest, keys]))
            smallest = np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))[:SKETCH_KEYS]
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
