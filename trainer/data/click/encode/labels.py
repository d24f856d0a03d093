"""Reads the labels of a block, and checks those of all blocks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError, listing
from shardwright.trainer.data.click.encode import values
from shardwright.trainer.data.click.encode.canonical import EMPTY, canonical
from shardwright.trainer.data.click.recipe import LabelColumn, Recipe
from shardwright.trainer.data.click.rules import Rules

_SPELLINGS = {
    "1": r"^(\+?1([.,]0*)?(e[+-]?0+)?|true|t|yes|y)$",
    "0": r"^([+-]?0([.,]0*)?(e[+-]?0+)?|false|f|no|n)$",
    "-1": r"^[-\x{2212}]1([.,]0*)?(e[+-]?0+)?$",
}
_VALUES_LISTED = 20


def from_numbers(numbers: NDArray[np.float64], label: LabelColumn) -> NDArray[np.float64]:
    """[rows] values of a label that is a number, or that a threshold makes binary."""
    missing = np.isnan(numbers)
    if not label.optional:
        values.refuse(missing, "not a number")
    if label.threshold is None:
        values.refuse(abs(numbers) > values.LARGEST, "too large")
        return numbers
    return np.where(missing, np.nan, numbers >= label.threshold)


def from_words(
    column: pa.Array, label: LabelColumn, rules: Rules
) -> tuple[NDArray[np.float32], list[str]]:
    """[rows] of 1, 0 or NaN, and some of the distinct values that `check` needs to know of."""
    words = values.as_ids(column, rules)
    lowered = pc.ascii_lower(words.dictionary)
    is_missing = np.asarray(pc.is_in(lowered, values.MISSING)) & label.optional
    by_word = np.full(len(lowered), np.nan, np.float32)
    found = []
    if label.positives:
        is_positive = np.asarray(pc.is_in(words.dictionary, _positives(label, rules)))
        is_missing &= np.asarray(pc.not_equal(lowered, "none"))  # it is a usual name of a class
        words.refuse(np.asarray(pc.equal(lowered, EMPTY)) & ~is_missing, "not a label")
        by_word[~is_missing] = 0
        by_word[is_positive] = 1
        found += words.dictionary.filter(is_positive).to_pylist()
        found += words.dictionary.filter(by_word == 0)[:_VALUES_LISTED].to_pylist()
    else:
        for word, pattern in _SPELLINGS.items():
            matches = np.flatnonzero(pc.match_substring_regex(lowered, pattern))
            by_word[matches] = word == "1"
            if len(matches):
                found.append(word)
        words.refuse(np.isnan(by_word) & ~is_missing, f"not 0 or 1 ({_remedy(label)})")
    return by_word[words.codes], found


def _remedy(label: LabelColumn) -> str:
    entry = f"+data.per_label.{label.name}"
    return (
        f"name the positive ones in {_key(label, 'positive')}; for ratings, set "
        f"{_key(label, 'threshold')}; to predict the number itself, {entry}={{kind:number}}"
    )


def _key(label: LabelColumn, setting: str) -> str:
    """The config key by which a user would give this label a `setting`."""
    return f"data.per_label.{label.name}.{setting}" if label.optional else f"data.label_{setting}"


def _positives(label: LabelColumn, rules: Rules) -> pa.Array:
    """The values that are named as positive, spelled as ids are."""
    return canonical(pa.array(label.positives, pa.string()), rules)


def check(pieces: Iterable[dict[str, Any]], recipe: Recipe, *, new_run: bool) -> list[str]:
    """Raise for labels that cannot be meant as they are read. Returns warnings of near misses.

    `pieces` is the metadata of every piece.
    """
    found: dict[str, dict[str, None]] = {label.name: {} for label in recipe.labels}
    for piece in pieces:
        for name, words in piece["label_words"].items():
            found[name] |= dict.fromkeys(words)
    warnings = []
    for label in recipe.labels:
        if label.positives:
            warnings += _check_positives(label, list(found[label.name]), recipe.rules, new_run)
        elif {"0", "-1"} <= found[label.name].keys():
            raise ShardwrightError(
                f"'{label.name}' holds both 0 and -1: say which labels are positive with "
                f"{_key(label, 'threshold')}"
            )
    return warnings


def _check_positives(
    label: LabelColumn, words: list[str], rules: Rules, new_run: bool
) -> list[str]:
    positives = _positives(label, rules).to_pylist()
    key = _key(label, "positive")
    if new_run and not set(words) & set(positives):
        raise ShardwrightError(
            f"{key}: no row has the label {' or '.join(map(repr, positives))}. "
            f"'{label.name}' holds {listing(map(repr, words)) or 'nothing'}."
        )
    alike = {positive.casefold().rstrip("."): positive for positive in positives}
    return [
        f"the label {word!r} counts as 0, and {positive!r} as 1: see {key}"
        for word in words
        if word not in positives and (positive := alike.get(word.casefold().rstrip(".")))
    ]
