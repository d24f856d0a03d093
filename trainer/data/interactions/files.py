"""The files of a prepared log. A checkpoint holds them all, so a saved run needs no other data.

Users and items are numbered in the order of their keys, which are hashes of their ids. SIDE is
`user` or `item`. Arrays are flat and little-endian.

meta.json               a `Meta`
notes.json              notes and warnings on the data, which are no part of the digest
SIDE_keys.bin           uint64 [entities], ascending
SIDE_ids.arrow          their ids as text
SIDE_numbers.bin        float32 [entities * numeric features], standardised, and 0 where missing
SIDE_K_edges.bin        int64 [entities + 1]: where each one's ids of feature K start
SIDE_K_rows.bin         int32: those ids, as rows of the feature's table
item_counts.bin         int64 [items]: each one's training rows
first_rows.bin          int64 [users]: each one's first row in the files
bounds.bin              int64 [3 * users + 1]: where each user's three `PARTS` start in the events
events.bin              int32: items, user by user and part by part; -1 is outside the catalogue

Rows that are scored later have the users' keys and ids, first_rows.bin and bounds.bin. All are
held out, and event_keys.bin (uint64) has their items' keys.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardwright.documents import validated
from shardwright.errors import ShardwrightError, later_release_error
from shardwright.trainer.randomness import Integers

FORMAT_VERSION = 1
MAX_ENTITIES = 2**31 - 1  # users, items, or ids of a feature

TRAINING, VALIDATION, HELD_OUT = PARTS = range(3)


@dataclass(frozen=True)
class EntityFeature:
    column: str
    rows: int  # of its table
    ids_per_entity: float


@dataclass(frozen=True)
class Side:
    """The users, or the items."""

    count: int
    features: tuple[EntityFeature, ...] = ()
    numeric: tuple[str, ...] = ()


@dataclass(frozen=True)
class Meta:
    format_version: int
    rules: int  # the version of the rules for ids
    ordered: bool  # whether the order of a user's items means something
    held_out_is_seen: bool  # the held-out rows are data.path's own, and not data.eval_path's
    users: Side
    items: Side


@dataclass
class Notes:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_meta(folder: Path) -> Meta:
    path = folder / "meta.json"
    if not (folder / "events.bin").exists():
        raise ShardwrightError(f"{folder} is not of a run on data=interactions")
    fields = json.loads(path.read_text())
    if fields["format_version"] > FORMAT_VERSION:
        raise later_release_error(folder)
    return validated(Meta, fields, f"{path} is malformed")


def mapped(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    """A flat array, which outlives its file."""
    if not path.stat().st_size:  # which cannot be mapped
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))


def find_keys(known: NDArray[np.uint64], keys: NDArray[np.uint64]) -> Integers:
    """The place of each of `keys` among the ascending `known`, or -1."""
    if not len(known):
        return np.full(len(keys), -1)
    order = keys.argsort()  # a search is several times quicker in order
    places = np.empty(len(keys), np.int64)
    places[order] = known.searchsorted(keys[order]).clip(max=len(known) - 1)
    return np.where(known[places] == keys, places, -1)


def read_ids(path: Path, numbers: Integers) -> list[str]:
    """The ids of these users or items, from their file."""
    import pyarrow as pa

    ids = np.empty(len(numbers), object)
    with pa.memory_map(str(path)) as file:
        reader = pa.ipc.open_file(file)
        start = 0
        for index in range(reader.num_record_batches):
            column = reader.get_batch(index).column(0)
            inside = np.flatnonzero((start <= numbers) & (numbers < start + len(column)))
            ids[inside] = column.take(numbers[inside] - start).to_numpy(zero_copy_only=False)
            start += len(column)
    return list(ids)
