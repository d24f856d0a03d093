"""How many of the ids in some rows were never trained on.

A vocabulary says so exactly. Other tables keep no ids, so seen.arrow has a sample of their training
keys: the few thousand smallest once scrambled, which in a small table are all. Only ids whose keys
are as small are then counted. unknown.json has the shares in the run's own held-out rows.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwright.trainer.data.click.encode.fitting import PieceSpan, merge_sketches, train_ids
from shardwright.trainer.data.click.encode.parsing import SKETCH_KEYS
from shardwright.trainer.data.prepare.arrays import SavedArrays, read_arrow, write_arrow

SEEN_FILE = "seen.arrow"
SHARES_FILE = "unknown.json"


class Seen(NamedTuple):
    """A sample of a table's training keys."""

    keys: NDArray[np.uint64]  # scrambled, sorted and distinct
    limit: int  # all training keys up to this one are in the sample

    @property
    def is_whole(self) -> bool:
        return self.limit == 2**64 - 1


NOTHING_SEEN = Seen(np.empty(0, np.uint64), limit=2**64 - 1)


class Shares(NamedTuple):
    """The share of unknown ids, by column."""

    training: dict[str, float]
    evaluation: dict[str, float]


def training_keys(spans: Sequence[PieceSpan], features: dict[int, bool], earlier: Seen) -> Seen:
    """The `earlier` sample of a table, joined with that of the training rows.

    `features` has the index of each feature that reads the table, and whether it is multi-valued.
    """
    sample, limit = earlier
    for span in spans:
        piece = SavedArrays(span.path)
        for feature, multi_valued in features.items():
            keys = piece[f"keys_{feature}"]
            if len(keys) == SKETCH_KEYS:
                limit = min(limit, int(keys[-1]))
            if span.train_rows < span.rows:
                places = piece[f"places_{feature}"][: train_ids(span, piece, feature, multi_valued)]
                keys = keys[np.bincount(places, minlength=len(keys))[: len(keys)] > 0]
            sample = merge_sketches(sample, keys[keys <= limit])
            if len(sample) == SKETCH_KEYS:
                limit = min(limit, int(sample[-1]))
    return Seen(sample, limit)


def count_new_keys(before: Seen, now: Seen) -> tuple[int, int]:
    """How many keys are in the later sample's table alone, and how many in the earlier one's."""
    new = np.count_nonzero(~np.isin(now.keys, before.keys))
    return int(new) * 2**64 // (now.limit + 1), len(before.keys) * 2**64 // (before.limit + 1)


def count_in_vocabulary(rows: NDArray[Any]) -> list[int]:
    """How many of these rows of a table are the one for unknown ids, and how many there are."""
    return [len(rows) - int(np.count_nonzero(rows)), len(rows)]


def count_in_sample(keys: NDArray[np.uint64], places: NDArray[Any], seen: Seen) -> list[int]:
    """How many ids were not `seen`, of how many that the sample can tell.

    `keys` and `places` are a feature's arrays of those names in a piece: see parsing.py.
    """
    counts = np.bincount(places, minlength=len(keys))[: len(keys)]
    counts[keys > seen.limit] = 0
    return [int(counts[~np.isin(keys, seen.keys)].sum()), int(counts.sum())]


def write_seen(path: Path, seen: dict[str, Seen]) -> None:
    table = pa.table(
        {
            "table": pa.array(list(seen), pa.string()),
            "keys": pa.array([sample.keys for sample in seen.values()], pa.list_(pa.uint64())),
            "limit": pa.array([sample.limit for sample in seen.values()], pa.uint64()),
        }
    )
    write_arrow(path, table)


def read_seen(folder: Path) -> dict[str, Seen]:
    """The sample of each table that has one. Under rules 1, a run may have none."""
    if not (folder / SEEN_FILE).exists():
        return {}
    columns = read_arrow(folder / SEEN_FILE).columns
    return {
        name.as_py(): Seen(keys.values.to_numpy(), limit.as_py())
        for name, keys, limit in zip(*columns, strict=True)
    }


def shares(counts: Sequence[dict[str, list[int]]]) -> dict[str, float]:
    """By column, from each piece's counts of unknown ids and of all ids."""
    totals: dict[str, Any] = {}
    for piece in counts:
        for column, pair in piece.items():
            totals[column] = totals.get(column, 0) + np.array(pair)
    return {column: float(unknown / ids) for column, (unknown, ids) in totals.items() if ids}


def usual_shares(assets: Path) -> dict[str, float]:
    """The shares in a run's held-out rows. Under rules 1, a run may have none."""
    path = assets / SHARES_FILE
    return dict(json.loads(path.read_text())) if path.exists() else {}


def report(
    found: Shares, path: Path, assets: Path | None, *, growing: bool
) -> tuple[str, list[str]]:
    """Write unknown.json to `path`, and return the shares in words and the warnings about them.

    With the `assets` of an earlier run, its shares are kept, and are what these are compared with.
    If its tables are `growing`, new ids are no cause for a warning.
    """
    usual = usual_shares(assets) if assets else found.evaluation
    if growing:
        usual |= found.evaluation
        assets = None
    path.write_text(json.dumps(usual))
    if found.training:
        rows = "training"
        remedy = (
            "A warm start keeps the earlier vocabulary, so they all share one row. To learn new "
            "ids, give checkpoint.continue_from in its place."
        )
    else:
        rows = "scored" if assets else "held-out"
        remedy = (
            "The model has learnt nothing of them. Check that they are written as in training "
            "(007 is not 7), or train on rows that have them."
        )
    shown = found.training or found.evaluation
    warnings = []
    for column, share in shown.items():
        if assets and _is_far_above(share, usual.get(column)):
            before = (
                f", against {usual[column]:.1%} of its held-out ones" if column in usual else ""
            )
            warnings.append(
                f"{share:.1%} of the ids in '{column}' are unknown to the run{before}. {remedy}"
            )
    listed = ", ".join(f"{column} {share:.1%}" for column, share in shown.items())
    return f"{rows} rows: {listed}" if listed else "", warnings


def _is_far_above(share: float, usual: float | None) -> bool:
    """Whether unknown ids have doubled or known ones halved, and by a tenth of all ids at least."""
    if usual is None:
        return share >= 0.5
    return share >= usual + 0.1 and (share >= 2 * usual or 1 - share <= (1 - usual) / 2)
