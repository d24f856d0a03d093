"""Warnings about columns that will not do what their user expects, judged from one block."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.conf.data_schema import ClickFiles, ColumnOverride
from shardwright.trainer.data.click.encode.canonical import EMPTY, canonical, computable
from shardwright.trainer.data.click.encode.lists import are_printed_lists, as_lists
from shardwright.trainer.data.click.encode.parsing import Piece
from shardwright.trainer.data.click.encode.roles import ENOUGH_ROWS, UNIQUE_SHARE
from shardwright.trainer.data.click.recipe import IdColumn, Recipe
from shardwright.trainer.data.click.rules import Rules

_LEAKING_AUC = 0.99  # from which a column gives the label away
_ROWS_FOR_STRUCTURE = 10_000
_IDS_FOR_STRUCTURE = 20_000
_IDS_PER_PART = 4  # from which distinct ids are far more than their distinct parts

_WEIGHT = r"[:=] ?-?(\d*\.\d+|\d(\.\d+)?e-\d+)$"
_WHOLE_WEIGHT = r":\d+$"
_FIELDS = 5  # so few words before a colon are rather names of fields, as in genre:12
_TIME = r"\d\d:\d\d"
_BETWEEN_PARTS = r"""[\s,;:=|\[\]{}()'"]+"""


def structure_warnings(
    columns: dict[str, pa.Array], recipe: Recipe, config: ClickFiles
) -> list[str]:
    """Warnings about ids that have parts of their own, which the model cannot see."""
    warnings = []
    for feature in recipe.features:
        is_settled = config.per_column.get(feature.column, ColumnOverride()).weighted is not None
        if feature.table.ids != "buckets" and not (feature.weighted or is_settled):
            cells = computable(columns[feature.column][:_ROWS_FOR_STRUCTURE], recipe.rules)
            if warning := _structure_of(cells, feature, recipe.rules):
                warnings.append(f"'{feature.column}' {warning}")
    return warnings


def _structure_of(cells: pa.Array, feature: IdColumn, rules: Rules) -> str | None:
    if feature.separator:
        cells = pc.list_flatten(as_lists(cells, feature.separator, rules))
    ids = canonical(cells[:_IDS_FOR_STRUCTURE], rules).unique()
    ids = ids.filter(pc.not_equal(ids, EMPTY))
    if len(ids) < 2:
        return None
    example = repr(ids[0].as_py()[:60])

    def most(mask: pa.Array) -> bool:
        return bool(mask.true_count > len(ids) / 2)

    if not feature.separator and most(are_printed_lists(ids, "|")):
        return f"holds lists such as {example}, each taken as one id: name it in data.multi_valued"
    if most(pc.match_substring_regex(ids, _TIME + ":")):
        return None
    if most(pc.match_substring_regex(ids, _WEIGHT)):
        bare_ids = len(pc.replace_substring_regex(ids, _WEIGHT, "").unique())
        if bare_ids < len(ids):
            return (
                f"holds id:weight pairs such as {example}. Weights are not read, so {bare_ids:,} "
                f"ids have become {len(ids):,} in the first rows. To read pairs with a colon, set "
                f"+data.per_column.{feature.column}.weighted=true, in data.multi_valued"
            )
    if feature.separator and pc.all(pc.match_substring_regex(ids, _WHOLE_WEIGHT)).as_py():
        bare_ids = len(pc.replace_substring_regex(ids, _WHOLE_WEIGHT, "").unique())
        if rules.numbers_in_lists and _FIELDS < bare_ids <= len(ids) / 2:
            return (
                f"holds ids such as {example}. If the number is a weight, set "
                f"+data.per_column.{feature.column}.weighted=true, and otherwise false"
            )
    parts = pc.split_pattern_regex(ids, _BETWEEN_PARTS).flatten()
    distinct_parts = len(parts.filter(pc.not_equal(parts, EMPTY)).unique())
    if len(ids) >= max(ENOUGH_ROWS, _IDS_PER_PART * distinct_parts):
        return (
            f"has {len(ids):,} distinct ids such as {example} in the first rows, but only "
            f"{distinct_parts:,} distinct parts. If the parts are the ids, give their separator: "
            f"+data.per_column.{feature.column}.value_separator=..., in data.multi_valued"
        )
    return None


def feature_warnings(piece: Piece, recipe: Recipe) -> list[str]:
    """Warnings about features that cannot help with new rows."""
    if piece.rows < ENOUGH_ROWS:
        return []
    warnings = []
    codes = {}  # [rows], by column with one id a row
    for index, feature in enumerate(recipe.features):
        if not feature.separator:
            ids = piece.arrays[f"ids_{index}"]
            distinct, codes[feature.column] = np.unique(ids, return_inverse=True)
            if feature.table.ids != "buckets" and len(distinct) >= UNIQUE_SHARE * piece.rows:
                warnings.append(
                    f"'{feature.column}' is unique to each of the first {piece.rows:,} rows, so "
                    "it may say nothing of new ones"
                )
    numeric = piece.arrays["numeric"].reshape(piece.rows, -1).T  # [columns, rows]
    all_labels = piece.arrays["labels"].reshape(piece.rows, -1).T  # [labels, rows]
    for label, values in zip(recipe.labels, all_labels, strict=True):
        known = ~np.isnan(values)
        if label.kind == "number" or not known.any():
            continue
        labels = values[known]
        scores = [
            (name, labels, np.nan_to_num(column[known], nan=-np.inf))
            for name, column in zip(recipe.number_columns, numeric, strict=True)
        ]
        scores += [(name, *_rates_of_the_other_half(labels, codes[name][known])) for name in codes]
        leaking = (name for name, *pair in scores if abs(_auc(*pair) - 0.5) >= _LEAKING_AUC - 0.5)
        which = f" '{label.name}'" if label.optional else ""
        warnings += [
            f"'{name}' gives the label{which} away: by itself, it predicts nearly every row"
            for name in dict.fromkeys(leaking)
        ]
    return warnings


def _rates_of_the_other_half(labels: NDArray[Any], codes: NDArray[Any]) -> tuple[Any, Any]:
    """The labels of half the rows, and their ids' share of positives in the other half."""
    known = np.random.default_rng(0).random(len(labels)) < 0.5
    positives = np.bincount(codes[known], labels[known], codes.max() + 1)
    rates = (positives + labels.mean()) / (np.bincount(codes[known], minlength=len(positives)) + 1)
    return labels[~known], rates[codes[~known]]


def _auc(labels: NDArray[Any], scores: NDArray[Any]) -> float:
    """The area under the ROC curve, from [rows] each. 0.5 if a class has too few rows to tell."""
    positives, negatives = np.sort(scores[labels == 1]), np.sort(scores[labels == 0])
    if min(len(positives), len(negatives)) < 5:
        return 0.5
    twice_won = (
        negatives.searchsorted(positives).sum() + negatives.searchsorted(positives, "right").sum()
    )
    return float(twice_won / (2 * len(positives) * len(negatives)))
