"""What is learnt from the training rows of all pieces: vocabularies, buckets and scaling."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwright.trainer.data.click.encode.parsing import SKETCH_KEYS
from shardwright.trainer.data.click.recipe import IdTable
from shardwright.trainer.data.prepare.arrays import SavedArrays, save_arrays
from shardwright.trainer.randomness import permute

KEYS_AT_ONCE = 2**22  # more are summed in groups, and those merged on disk

_VALUES_FOR_QUANTILES = 2**20

Tally = list[NDArray[Any]]  # scrambled keys, their counts, and their first places among all words


@dataclass(frozen=True)
class Part:
    """A piece's place among all rows."""

    task: str
    path: Path
    start: int
    rows: int
    train_rows: int  # its first rows
    bag_start: int  # ids of multi-valued features before it


def train_ids(part: Part, piece: SavedArrays, feature: int, multi_valued: bool) -> int:
    """How many of a feature's ids belong to training rows."""
    if multi_valued:
        return int(piece[f"lengths_{feature}"][: part.train_rows].sum())
    return part.train_rows


def vocabulary(parts: Sequence[Part], features: dict[int, bool], table: IdTable) -> pa.Array:
    """The id of each row from 1 on. `features` says of each reader whether it is multi-valued."""
    sources = [(part, feature) for part in parts if part.train_rows for feature in features]
    sizes = [len(SavedArrays(part.path)[f"keys_{feature}"]) for part, feature in sources]
    starts = np.cumsum([0, *sizes])

    def tally(part: Part, feature: int, start: int) -> Tally:
        piece = SavedArrays(part.path)
        keys, order, counts = (piece[f"{name}_{feature}"] for name in ("keys", "order", "counts"))
        if part.train_rows < part.rows:
            own = piece[f"ids_{feature}"][: train_ids(part, piece, feature, features[feature])]
            counts = np.bincount(own, minlength=len(keys))[order]
        return [keys.copy(), counts.astype(np.int64), order + np.int64(start)]

    numbered = zip(sources, starts.tolist(), strict=False)
    groups = groupby(numbered, key=lambda each: each[1] // KEYS_AT_ONCE)
    runs = (_summed([tally(*source, start) for source, start in own]) for _, own in groups)
    counts = places = np.empty(0, np.int64)
    for _, found, firsts in (
        runs if starts[-1] < KEYS_AT_ONCE else _merged(runs, parts[0].path.parent)
    ):
        frequent = found >= table.min_count
        counts = np.concatenate([counts, found[frequent]])
        places = np.concatenate([places, firsts[frequent]])
        if table.max_rows and len(counts) >= table.max_rows:
            best = np.lexsort((places, -counts))[: table.max_rows - 1]
            counts, places = counts[best], places[best]
    places.sort()
    words = [
        SavedArrays(part.path)[f"words_{feature}"].take(own - start).cast(pa.large_string())
        for (part, feature), start, own in zip(
            sources, starts, np.split(places, places.searchsorted(starts[1:-1])), strict=False
        )
    ]
    # Frequent ids appear first. Shuffled, they spread over the stripes of a row-wise table.
    return pa.concat_arrays(words).take(permute(np.arange(len(places)), len(places), 0))


def _merged(runs: Iterable[Tally], scratch: Path) -> Iterator[Tally]:
    """The sum of sorted tallies, by way of files, in as many ranges of keys as tallies."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        paths = []
        for number, run in enumerate(runs):
            paths.append(Path(folder, str(number)))
            save_arrays(dict(zip("012", run, strict=True)), paths[-1])
        for number in range(len(paths)):
            low, high = (
                np.uint64(2**64 * n // len(paths) - n + number) for n in (number, number + 1)
            )
            tallies = []
            for saved in map(SavedArrays, paths):
                span = slice(saved["0"].searchsorted(low), saved["0"].searchsorted(high, "right"))
                tallies.append([saved[name][span].copy() for name in "012"])
            yield _summed(tallies)


def _summed(tallies: list[Tally]) -> Tally:
    keys, counts, places = map(np.concatenate, zip(*tallies, strict=True))
    if not len(keys):
        return [keys, counts, places]
    order = np.argsort(keys)
    keys = keys[order]
    runs = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    return [
        keys[runs],
        np.add.reduceat(counts[order], runs),
        np.minimum.reduceat(places[order], runs),
    ]


def distinct(parts: Sequence[Part], features: Sequence[int]) -> int:
    """How many ids these features have: exactly if few, else within about 2%."""
    least = np.empty(0, np.uint64)
    for part in parts:
        piece = SavedArrays(part.path)
        for feature in features:
            keys = piece[f"keys_{feature}"][:SKETCH_KEYS]
            full = len(least) == SKETCH_KEYS
            keys = np.sort(np.concatenate([least, keys[keys < least[-1]] if full else keys]))
            least = np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))[:SKETCH_KEYS]
    if len(least) < SKETCH_KEYS:
        return len(least)
    return round((SKETCH_KEYS - 1) * 2**64 / int(least[-1]))


def bucket_edges(parts: Sequence[Part], feature: int, count: int) -> list[float]:
    """Quantiles, from evenly spaced training rows. Ties leave fewer than were asked for."""
    stride = math.ceil(sum(part.train_rows for part in parts) / _VALUES_FOR_QUANTILES)
    sample = np.concatenate(
        [
            SavedArrays(p.path)[f"ids_{feature}"][-p.start % stride : p.train_rows : stride].copy()
            for p in parts
        ]
    )
    if not len(known := sample[~np.isnan(sample)]):
        return []
    edges = np.unique(np.quantile(known, np.arange(1, count) / count, method="lower"))
    above = np.concatenate([ordered := np.sort(known), [np.inf]])[
        ordered.searchsorted(edges, "right")
    ]
    return [float(edge) for edge in above[np.isfinite(above)]]


def scaling(parts: Sequence[Part], columns: int) -> dict[str, Any]:
    """Each numeric column's mean and deviation, and which columns are missing in any row."""
    count, mean, squares = np.zeros((3, columns))
    for part in parts:
        own = SavedArrays(part.path)["numeric"].reshape(part.rows, columns)[: part.train_rows]
        own = own.T.astype(np.float64, order="C")
        missing = np.isnan(own)
        more, own[missing] = own.shape[1] - np.count_nonzero(missing, 1), 0
        own_mean = own.sum(1) / np.maximum(more, 1)
        own -= own_mean[:, None]
        own[missing] = 0
        share = more / np.maximum(count + more, 1)
        squares += np.einsum("ij,ij->i", own, own) + (own_mean - mean) ** 2 * count * share
        mean += (own_mean - mean) * share
        count += more
    deviation = np.sqrt(squares / np.maximum(count, 1))
    return {
        "mean": mean.tolist(),
        "deviation": np.where(deviation > 1e-9 * abs(mean), deviation, 1).tolist(),
        "flagged": np.flatnonzero(count < sum(part.train_rows for part in parts)).tolist(),
    }
