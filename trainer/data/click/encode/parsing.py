"""From a batch of raw rows to a piece: its arrays, as far as they need no other batch.

label, weight   [rows]
numeric         [rows * columns] float32, transformed, and NaN where missing
lengths_K       of feature K's lists, if it is multi-valued
ids_K           its rows or keys; for a vocabulary, places in words_K; for buckets, the numbers
keys_K          its distinct keys, scrambled and sorted; without a vocabulary, only the first few
words_K         for a vocabulary: the distinct ids, in the order of their first appearance
order_K         for each of keys_K, its place in words_K
counts_K        and how often it occurs
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import MAX_ROWS
from shardwright.splitmix import splitmix
from shardwright.trainer.data.click.encode import values
from shardwright.trainer.data.click.encode.keys import keys_of
from shardwright.trainer.data.click.recipe import IdColumn, Recipe
from shardwright.trainer.data.formats.source import ColumnBatch

SKETCH_KEYS = 4096  # the least scrambled keys, from which the number of distinct ones follows
SKIPPING_ADVICE = ". To leave such rows out, set data.skip_malformed=true."

_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class Piece:
    rows: int
    skipped: int = 0
    first_skipped: str = ""  # its place and its fault
    arrays: dict[str, Any] = field(default_factory=dict)
    missing: dict[str, int] = field(default_factory=dict)  # rows, by column
    negatives: list[int] = field(default_factory=list)  # which of 0 and -1 are among the labels


class _BadColumnError(Exception):
    """Its arguments are the column's name and the `BadValueError`."""


def parse(
    path: Path, batch: ColumnBatch, recipe: Recipe, *, skip: bool, counts: bool = False
) -> Piece:
    """With `skip`, bad rows are left out and counted. With `counts`, numbers should be whole."""
    advice = SKIPPING_ADVICE * bool(recipe.label)
    if batch.malformed and not skip:
        raise ShardwrightError(f"{path}, {batch.first_malformed}{advice}")
    columns = dict(zip(recipe.columns, batch.columns, strict=True))
    lists = {feature.column for feature in recipe.features if feature.separator}
    for name, column in columns.items():
        if values.is_list(column) and name not in lists:
            raise ShardwrightError(f"{path}: '{name}' holds lists: name it in data.multi_valued")
    kept, skipped, first = np.arange(len(batch.columns[0])), batch.malformed, batch.first_malformed
    while True:
        own = {n: c if len(kept) == len(c) else c.take(kept) for n, c in columns.items()}
        try:
            return _convert(
                own,
                recipe,
                Piece(len(kept), skipped, first and f"{path}, {first}"),
                batch.decimal_comma,
                counts,
            )
        except _BadColumnError as failure:
            name, error = failure.args
        value = own[name][error.rows[0]].as_py()
        shown = "empty" if value in (None, "") else repr(str(value)[:60])
        first = first or f"{batch.place(int(kept[error.rows[0]]))}: '{name}' is {shown}, {error}"
        if not skip:
            raise ShardwrightError(f"{path}, {first}{advice}")
        kept, skipped = np.delete(kept, error.rows), skipped + len(error.rows)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except values.BadValueError as error:
        raise _BadColumnError(name, error) from None


def _convert(
    columns: dict[str, pa.Array], recipe: Recipe, piece: Piece, comma: bool, counts: bool
) -> Piece:
    commas = comma and any(values.holds(columns[name], b",") for name in recipe.numeric)

    def numbers(name: str) -> NDArray[np.float64]:
        found = values.as_numbers(columns[name], decimal_comma=comma)
        piece.missing[name] = int(np.isnan(found).sum())
        if commas:
            grouped = pc.match_substring_regex(columns[name], r"^\s*-?\d{1,3}\.\d{3}\s*$")
            values.refuse(grouped, "in a file with decimal commas (write it without the point)")
        if counts and pa.types.is_string(columns[name].type):
            values.refuse(
                np.floor(found) < found, "not a count (write it without thousands separators)"
            )
        return found

    arrays = piece.arrays
    arrays["label"] = np.zeros(piece.rows, np.uint8)
    if recipe.label:
        with _blaming(recipe.label):
            if recipe.threshold is None:
                labels = values.as_labels(columns[recipe.label])
                piece.negatives = [label for label in (0, -1) if label in labels]
                arrays["label"][labels == 1] = 1
            else:
                values.refuse(np.isnan(ratings := numbers(recipe.label)), "not a number")
                arrays["label"][ratings >= recipe.threshold] = 1
    if recipe.weight:
        with _blaming(recipe.weight):
            weights = numbers(recipe.weight)
            values.refuse(~((weights >= 0) & (weights <= _LARGEST)), "not a number of 0 or more")
            arrays["weight"] = weights.astype(np.float32)
    numeric = np.empty((len(recipe.numeric), piece.rows), np.float32)
    for own, (name, transform) in zip(numeric, recipe.numeric.items(), strict=True):
        with _blaming(name):
            found = numbers(name)
            if transform != "none":
                found = np.copysign(
                    (np.log1p if transform == "log" else np.sqrt)(abs(found)), found
                )
            values.refuse(abs(found) > _LARGEST, "too large")
            own[:] = found
    arrays["numeric"] = numeric.T.ravel()
    for index, feature in enumerate(recipe.features):
        with _blaming(feature.column):
            own_arrays = (
                {"ids": numbers(feature.column)}
                if feature.table.ids == "buckets"
                else _ids(columns[feature.column], feature, piece)
            )
        arrays |= {f"{name}_{index}": array for name, array in own_arrays.items()}
    return piece


def _ids(column: pa.Array, feature: IdColumn, piece: Piece) -> dict[str, Any]:
    if feature.last_characters:
        column = pc.utf8_slice_codeunits(values.canonical(column), -feature.last_characters)
    ids, table = values.as_ids(column, feature.separator), feature.table
    keys, plain = keys_of(ids.words)
    spread, counts = splitmix(keys), np.bincount(ids.codes, minlength=len(keys))
    if ids.lengths is None:
        arrays, empty = {}, counts[np.flatnonzero(pc.equal(ids.words, values.EMPTY))]
    else:
        arrays, empty = {"lengths": ids.lengths}, ids.lengths == 0
    piece.missing[feature.column] = int(empty.sum())
    if table.ids == "vocabulary":
        order = np.argsort(spread).astype(np.int32)
        found = {"words": ids.words, "order": order, "counts": counts[order].astype(np.int32)}
        return arrays | found | {"ids": ids.codes, "keys": spread[order]}
    if table.ids == "hash":
        assert table.max_rows is not None
        keys = (spread % np.uint64(table.max_rows)).astype(np.min_scalar_type(table.max_rows))
    elif table.ids == "identity":
        rows = table.max_rows or MAX_ROWS
        problem = f"not a row from 0 to {rows - 1:,} (for any ids, use a vocabulary or a hash)"
        ids.refuse(~plain | (keys < 0) | (keys >= rows), problem)
    return arrays | {"ids": keys[ids.codes], "keys": np.sort(spread)[:SKETCH_KEYS]}
