"""From a batch of raw rows to a piece: its arrays, as far as they need no other batch.

labels          [rows * labels] float32, and NaN where missing
weight, group   [rows]
time            [rows] keys, in whose order the piece's rows then are
numeric         [rows * numbers] float32, transformed, and NaN where missing
lengths_K       of feature K's lists, if it is multi-valued
weights_K       of its ids, if it is weighted
ids_K           its rows or keys; for a vocabulary, indices in words_K; for buckets, the numbers
keys_K          its distinct keys, scrambled and sorted; without a vocabulary, only the first few
places_K        without a vocabulary: each id's index in keys_K, or SKETCH_KEYS if it is not there
words_K         for a vocabulary: the distinct ids, in the order of their first appearance
order_K         for each of keys_K, its index in words_K
counts_K        for each of keys_K, how often it occurs
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import MAX_ROWS
from shardwright.splitmix import splitmix
from shardwright.trainer.data.click.encode import labels, number_lists, times, values
from shardwright.trainer.data.click.encode.canonical import (
    EMPTY,
    as_text,
    canonical,
    computable,
    holds,
)
from shardwright.trainer.data.click.encode.keys import keys_of
from shardwright.trainer.data.click.encode.lists import has_nested_items, is_list
from shardwright.trainer.data.click.recipe import IdColumn, Recipe
from shardwright.trainer.data.click.rules import Rules
from shardwright.trainer.data.formats.source import ColumnBatch
from shardwright.trainer.randomness import Integers

SKETCH_KEYS = 4096  # so many of the smallest scrambled keys estimate the number of distinct ones
SKIPPING_ADVICE = ". To leave such rows out, set data.skip_malformed=true."


@dataclass
class Piece:
    """One parsed block of a file. The module's docstring lists its `arrays`."""

    rows: int
    skipped: int = 0
    first_skipped: str = ""  # where the first skipped row is, and its fault
    arrays: dict[str, Any] = field(default_factory=dict)
    missing: dict[str, int] = field(default_factory=dict)  # rows, by column
    label_words: dict[str, list[str]] = field(default_factory=dict)  # see `labels.from_words`
    time_kind: str = ""  # see `times.as_times`


class _BadColumnError(Exception):
    """A `BadValueError`, with the name of the column that it is about."""

    def __init__(self, column: str, error: values.BadValueError) -> None:
        super().__init__(column, error)
        self.column = column
        self.error = error


def parse(
    path: Path, batch: ColumnBatch, recipe: Recipe, *, skip: bool, counts: bool = False
) -> Piece:
    """With `skip`, bad rows are left out and counted. With `counts`, numbers should be whole."""
    advice = SKIPPING_ADVICE if recipe.labelled else ""
    if batch.malformed and not skip:
        raise ShardwrightError(f"{path}, {batch.first_malformed}{advice}")
    columns = {
        name: computable(column, recipe.rules)
        for name, column in zip(recipe.columns, batch.columns, strict=True)
    }
    _check_lists(path, columns, recipe)
    kept = np.arange(len(batch.columns[0]))
    skipped = batch.malformed
    first_fault = batch.first_malformed
    while True:  # each failure drops the bad rows of one column, and starts again
        first_skipped = f"{path}, {first_fault}" if first_fault else ""
        piece = Piece(rows=len(kept), skipped=skipped, first_skipped=first_skipped)
        try:
            if recipe.time:
                kept = _by_time(columns, recipe.time, kept, piece, batch.decimal_comma)
            kept_columns = columns
            if recipe.time or skipped > batch.malformed:
                kept_columns = {name: column.take(kept) for name, column in columns.items()}
            converter = _Converter(kept_columns, recipe, piece, batch.decimal_comma, counts)
            converter.fill_piece()
            return piece
        except _BadColumnError as failure:
            name = failure.column
            error = failure.error
        if not first_fault:
            row = int(kept[error.rows].min())
            first_fault = f"{batch.locate(row)}: {error.describe(name, columns[name][row])}"
        if not skip:
            raise ShardwrightError(f"{path}, {first_fault}{advice}")
        kept = np.delete(kept, error.rows)
        skipped += len(error.rows)


def _check_lists(path: Path, columns: dict[str, pa.Array], recipe: Recipe) -> None:
    """Raise for a column of lists that the recipe cannot read as such."""
    bags = [feature for feature in recipe.features if feature.separator]
    lists = {*recipe.vectors, *(bag.column for bag in bags), *(bag.weight_column for bag in bags)}
    lists -= {*recipe.roles.categorical, recipe.group, recipe.time}
    maps = {bag.column for bag in bags if bag.weighted and not bag.weight_column}
    for name, column in columns.items():
        if not is_list(column) or (name in maps and pa.types.is_map(column.type)):
            continue
        if has_nested_items(column):
            raise ShardwrightError(f"{path}: '{name}' is of type {column.type}, and holds no ids")
        if name not in lists:
            raise ShardwrightError(
                f"{path}: '{name}' holds lists: name it in data.multi_valued, or if they are "
                "vectors in data.numeric"
            )


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Attach the column's name to a `BadValueError` that is raised inside."""
    try:
        yield
    except values.BadValueError as error:
        raise _BadColumnError(name, error) from None


def _by_time(
    columns: dict[str, pa.Array], name: str, rows: Integers, piece: Piece, decimal_comma: bool
) -> Integers:
    """The numbers `rows`, in the order of the column `name`. Gives `piece` their times."""
    with _blaming(name):
        keys, piece.time_kind = times.as_times(
            columns[name].take(rows), decimal_comma=decimal_comma
        )
    order = np.argsort(keys, kind="stable")
    piece.arrays["time"] = keys[order]
    return rows[order]


@dataclass
class _Converter:
    """Fills `piece` from the columns, or raises `_BadColumnError` for the first bad one."""

    columns: dict[str, pa.Array]
    recipe: Recipe
    piece: Piece
    decimal_comma: bool
    counts: bool  # numbers should be whole

    def fill_piece(self) -> None:
        recipe = self.recipe
        arrays = self.piece.arrays
        arrays["labels"] = self._labels().T.ravel()
        if recipe.group:
            with _blaming(recipe.group):
                groups = values.as_ids(self.columns[recipe.group], recipe.rules)
            arrays["group"] = keys_of(groups.dictionary)[0].take(groups.codes)
        if recipe.weight:
            with _blaming(recipe.weight):
                weights = self._numbers(recipe.weight)
                is_valid = (weights >= 0) & (weights <= values.LARGEST)
                values.refuse(~is_valid, "not a number of 0 or more")
            arrays["weight"] = weights.astype(np.float32)
        arrays["numeric"] = self._numeric_features().T.ravel()
        for index, feature in enumerate(recipe.features):
            with _blaming(feature.column):
                feature_arrays = self._feature_arrays(feature)
            arrays |= {f"{name}_{index}": array for name, array in feature_arrays.items()}

    def _labels(self) -> NDArray[np.float32]:
        """[labels, rows], and NaN where missing."""
        recipe = self.recipe
        piece = self.piece
        targets = np.full((len(recipe.labels), piece.rows), np.nan, np.float32)
        if not recipe.labelled:
            return targets
        for target, label in zip(targets, recipe.labels, strict=True):
            with _blaming(label.name):
                if label.kind == "number" or label.threshold is not None:
                    target[:] = labels.from_numbers(self._numbers(label.name, compared=True), label)
                else:
                    column = self.columns[label.name]
                    target[:], words = labels.from_words(column, label, recipe.rules)
                    piece.label_words[label.name] = words
            piece.missing[label.name] = int(np.isnan(target).sum())
        return targets

    def _numeric_features(self) -> NDArray[np.float32]:
        """[numbers, rows], transformed, and NaN where missing."""
        recipe = self.recipe
        numeric = np.empty((len(recipe.number_columns), self.piece.rows), np.float32)
        filled = 0
        for name, transform in recipe.numeric.items():
            with _blaming(name):
                if vector := recipe.vectors.get(name):
                    parsed = number_lists.as_vectors(
                        self.columns[name], vector, recipe.rules, decimal_comma=self.decimal_comma
                    )
                    self.piece.missing[name] = int(np.isnan(parsed[0]).sum())
                else:
                    parsed = self._numbers(name)[None]
                if transform != "none":
                    compress = np.log1p if transform == "log" else np.sqrt
                    parsed = np.copysign(compress(abs(parsed)), parsed)
                values.refuse((abs(parsed) > values.LARGEST).any(0), "too large")
            numeric[filled : filled + len(parsed)] = parsed
            filled += len(parsed)
        return numeric

    def _feature_arrays(self, feature: IdColumn) -> dict[str, Any]:
        if feature.table.ids == "buckets":
            return {"ids": self._numbers(feature.column, compared=True)}
        ids = _read_ids(self.columns, feature, self.recipe.rules, decimal_comma=self.decimal_comma)
        return _id_arrays(ids, feature, self.piece)

    def _numbers(self, name: str, *, compared: bool = False) -> NDArray[np.float64]:
        """[rows] of a column, which may be `compared` with a threshold or with buckets' edges."""
        cells = column = self.columns[name]
        is_inexact = column.type == pa.float32() or pa.types.is_decimal(column.type)
        if compared and is_inexact and self.recipe.rules.by_value:
            cells = as_text(column)  # a float32 of 0.7 lies below an edge of 0.7; its text does not
        parsed = values.as_numbers(cells, decimal_comma=self.decimal_comma)
        self.piece.missing[name] = int(np.isnan(parsed).sum())
        if self._has_commas:
            grouped = pc.match_substring_regex(column, r"^\s*-?\d{1,3}\.\d{3}\s*$")
            values.refuse(grouped, "in a file with decimal commas (write it without the point)")
        if self.counts and pa.types.is_string(column.type):
            problem = "not a count (write it without thousands separators)"
            values.refuse(np.floor(parsed) < parsed, problem)
        return parsed

    @cached_property
    def _has_commas(self) -> bool:
        """Whether the file may have decimal commas, and a numeric column does."""
        scalars = [name for name in self.recipe.numeric if name not in self.recipe.vectors]
        return self.decimal_comma and any(holds(self.columns[name], b",") for name in scalars)


def _read_ids(
    columns: dict[str, pa.Array], feature: IdColumn, rules: Rules, *, decimal_comma: bool
) -> values.Ids:
    if feature.weighted:
        return number_lists.as_weighted_ids(columns, feature, rules, decimal_comma=decimal_comma)
    column = columns[feature.column]
    if feature.last_characters:
        column = pc.utf8_slice_codeunits(canonical(column, rules), -feature.last_characters)
    return values.as_ids(column, rules, feature.separator)


def _id_arrays(ids: values.Ids, feature: IdColumn, piece: Piece) -> dict[str, Any]:
    """A feature's arrays, named without their _K. Counts its empty rows in `piece.missing`."""
    table = feature.table
    keys, is_integer = keys_of(ids.dictionary)
    scrambled = splitmix(keys)
    arrays = {}
    if ids.lengths is None:
        empty_codes = np.flatnonzero(pc.equal(ids.dictionary, EMPTY)).tolist()
        empty_rows = sum(np.count_nonzero(ids.codes == code) for code in empty_codes)
    else:
        arrays["lengths"] = ids.lengths
        empty_rows = (ids.lengths == 0).sum()
    if ids.weights is not None:
        arrays["weights"] = ids.weights.astype(np.float32)
    piece.missing[feature.column] = int(empty_rows)
    if table.ids == "vocabulary":
        order = np.argsort(scrambled).astype(np.int32)
        counts = np.bincount(ids.codes, minlength=len(keys))
        return arrays | {
            "words": ids.dictionary,
            "order": order,
            "counts": counts[order].astype(np.int32),
            "ids": ids.codes,
            "keys": scrambled[order],
        }
    if table.ids == "hash":
        assert table.max_rows is not None
        keys = (scrambled % np.uint64(table.max_rows)).astype(np.min_scalar_type(table.max_rows))
    elif table.ids == "identity":
        rows = table.max_rows or MAX_ROWS
        problem = f"not a row from 0 to {rows - 1:,} (for any ids, use a vocabulary or a hash)"
        ids.refuse(~is_integer | (keys < 0) | (keys >= rows), problem)
    smallest = np.arange(len(keys))
    if len(keys) > SKETCH_KEYS:
        smallest = np.argpartition(scrambled, SKETCH_KEYS)[:SKETCH_KEYS]
    smallest = smallest[np.argsort(scrambled[smallest])]
    places = np.full(len(keys), SKETCH_KEYS, np.uint16)
    places[smallest] = np.arange(len(smallest))
    codes = ids.codes.astype(np.intp)  # else each `take` converts them
    return arrays | {
        "ids": keys.take(codes),
        "keys": scrambled[smallest],
        "places": places.take(codes),
    }
