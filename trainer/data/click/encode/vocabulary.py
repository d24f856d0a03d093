"""Which ids get a row of a vocabulary's table, and the files that record it.

A run keeps a tally of the ids that are still below min_count. One that continues it counts on from
there, and gives its new ids the rows after the earlier ones.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwright.splitmix import splitmix
from shardwright.trainer.data.click.encode.canonical import canonical
from shardwright.trainer.data.click.encode.fitting import PieceSpan, train_counts
from shardwright.trainer.data.click.encode.keys import keys_of
from shardwright.trainer.data.click.recipe import IdTable
from shardwright.trainer.data.click.rules import Rules
from shardwright.trainer.data.prepare.arrays import (
    SavedArrays,
    read_arrow,
    save_arrays,
    write_arrow,
)
from shardwright.trainer.randomness import permute

KEYS_AT_ONCE = 2**22  # more are summed in groups, and those merged on disk
MOST_RARE_IDS = 2**20  # in a table's tally

_IDS_AT_ONCE = 2**18  # of a vocabulary, when their keys are computed


class Tally(NamedTuple):
    """How often ids occur. Each array is [ids], in the order of the keys."""

    keys: NDArray[Any]  # scrambled
    counts: NDArray[Any]
    first_seen: NDArray[Any]  # the id's first index in all pieces' words_K, laid end to end


class RareIds(NamedTuple):
    """Both are [ids]. In a file, the keys ascend."""

    keys: NDArray[np.uint64]  # scrambled
    counts: NDArray[np.int64]


NO_RARE_IDS = RareIds(np.empty(0, np.uint64), np.empty(0, np.int64))


def vocabulary_file(table: int) -> str:
    return f"vocabulary_{table}.arrow"


def tally_file(table: int) -> str:
    return f"tally_{table}.arrow"


def read_vocabulary(folder: Path, table: int) -> pa.Array:
    """The id of each row of table number `table`, from row 1 on."""
    return read_arrow(folder / vocabulary_file(table))["id"].combine_chunks()


def write_vocabulary(path: Path, ids: pa.Array) -> None:
    write_arrow(path, pa.table({"id": ids}))


def read_rare_ids(folder: Path, table: int) -> RareIds:
    """A run has no file if it has no such ids, or if it is of prepared format 1 or 2."""
    if not (folder / tally_file(table)).exists():
        return NO_RARE_IDS
    keys, counts = read_arrow(folder / tally_file(table)).columns
    return RareIds(keys.to_numpy(), counts.to_numpy())


def write_rare_ids(path: Path, rare: RareIds) -> None:
    order = rare.keys.argsort()
    write_arrow(path, pa.table({"key": rare.keys[order], "count": rare.counts[order]}))


def scrambled_keys(vocabulary: pa.Array, rules: Rules) -> NDArray[np.uint64]:
    keys = np.empty(len(vocabulary), np.uint64)
    for start in range(0, len(vocabulary), _IDS_AT_ONCE):
        ids = vocabulary[start : start + _IDS_AT_ONCE]
        if not rules.by_value:  # format 1 stored ids as they were spelled
            ids = canonical(ids, rules)
        chunk, _ = keys_of(ids)
        keys[start : start + len(chunk)] = splitmix(chunk)
    return keys


def new_ids(
    spans: Sequence[PieceSpan],
    features: dict[int, bool],
    table: IdTable,
    known: NDArray[np.uint64],
    earlier: RareIds,
) -> tuple[pa.Array, RareIds]:
    """The ids that get the table's next rows, after the `known` sorted keys, and those still rare.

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
    room = table.max_rows and max(0, table.max_rows - 1 - len(known))
    rare = NO_RARE_IDS
    recurred = np.zeros(len(earlier.keys), bool)
    for total in totals:
        is_new = (total.counts > 0) & (_places(total.keys, known) < 0)
        total = Tally(*(array[is_new] for array in total))
        places = _places(total.keys, earlier.keys)
        total.counts[places >= 0] += earlier.counts[places[places >= 0]]
        recurred[places[places >= 0]] = True
        frequent = total.counts >= table.min_count
        rare = _joined(rare, RareIds(total.keys[~frequent], total.counts[~frequent]))
        counts = np.concatenate([counts, total.counts[frequent]])
        first_seen = np.concatenate([first_seen, total.first_seen[frequent]])
        if room is not None and len(counts) > room:
            ties = np.arange(len(counts)) if by_key else first_seen
            best = np.sort(np.lexsort((ties, -counts))[:room])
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
    rare = _joined(rare, RareIds(earlier.keys[~recurred], earlier.counts[~recurred]))
    return pa.concat_arrays(ids).take(order), rare


def _places(keys: NDArray[np.uint64], among: NDArray[np.uint64]) -> NDArray[np.intp]:
    """The place of each key `among` sorted ones, or -1."""
    if not len(among):
        return np.full(len(keys), -1)
    places = among.searchsorted(keys).clip(max=len(among) - 1)
    return np.where(among[places] == keys, places, -1)


def _joined(first: RareIds, second: RareIds) -> RareIds:
    """If they are too many, the highest counts stay, and of equal ones the `first`."""
    keys = np.concatenate([first.keys, second.keys])
    counts = np.concatenate([first.counts, second.counts])
    if len(keys) <= MOST_RARE_IDS:
        return RareIds(keys, counts)
    kept = np.sort(np.argsort(-counts, kind="stable")[:MOST_RARE_IDS])
    return RareIds(keys[kept], counts[kept])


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
