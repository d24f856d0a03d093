"""Judges columns from the first rows of a file: their roles, and which should not be features."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.conf.schema import ClickFiles, TableData
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.encode import values
from shardwright.trainer.data.click.encode.parsing import SKIPPING_ADVICE, Piece
from shardwright.trainer.data.click.recipe import Recipe, Roles, label_of
from shardwright.trainer.data.formats import criteo
from shardwright.trainer.data.formats.criteo_names import COUNTS, IDS
from shardwright.trainer.data.formats.source import Source, find_columns, plain, reading

_ENOUGH_ROWS = 50  # to say that a column is unique, or gives the label away
_FEW_VALUES = 10  # whole numbers that take no more values are categories
_UNIQUE_SHARE = 0.99  # of distinct values among the rows, from which a column counts as unique
_LEAKING_AUC = 0.99  # from which a column gives the label away

_INDEX = r"|unnamed:_\d+|__index_level_\d+__|_index_level_\d+_"
_ID_NAME = r"(.*[\W_])?(u?u?id|key|code|zip|sku|user|item|movie|product|customer|category)s?"
_ID_NAME += r"|.*(user|item|movie)id"
_COUNT_NAME = r"^(n|num|total|count)_|_(per|of)_"
_TIME_NAME = r"(.*[\W_])?(timestamp|datetime|date|ts)|time|.*ed_at"
_DATE = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ t]\d.*)?$"
# Also with units and separators, so that such a column is refused and not taken for ids.
_QUANTITY = (
    r"^[$€£]? ?[+\x{2212}(-]?[$€£]?(\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+|\d*)([.,]\d*)?"
    r"(e[+-]?\d+)?\)? ?[%€]?$"
)


def infer_roles(
    sources: list[tuple[Path, Source]], config: ClickFiles
) -> tuple[Roles, dict[str, str]]:
    """The roles, and why each of the other columns is left out."""
    if config.name == "criteo":
        _, source = sources[0]
        if isinstance(source, criteo.Arrays) and source.multi_valued:
            return Roles(numeric=COUNTS, multi_valued=tuple(source.multi_valued)), {}
        return Roles(numeric=COUNTS, categorical=IDS), {}
    if not isinstance(config, TableData):  # Avazu, where every feature is categorical
        _, source = sources[0]
        titles = [title.strip() for title in source.header if not _is_index(title)]
        features = [title for title in titles if plain(title) not in ("id", label_of(config))]
        return Roles(categorical=tuple(features)), {}
    keys = {config.label: "data.label"} | dict.fromkeys(config.ignore, "data.ignore")
    if config.weight:
        keys[config.weight] = "data.weight"
    path, columns = _first_rows(sources, keys, skip=config.skip_malformed)
    by_role: dict[str, list[str]] = {role: [] for role in vars(Roles())}
    left_out = {}
    for name, column in columns.items():
        try:
            role = _role(name, column, config)
        except pa.ArrowException:
            role = f"of type {column.type}"
        if role in by_role:
            by_role[role].append(name)
        else:
            left_out[name] = role
    if not by_role["categorical"] + by_role["multi_valued"]:
        raise ShardwrightError(
            f"no column of {path} looks like ids: name some in data.categorical, and the numbers "
            "in data.numeric"
        )
    return Roles(**{role: tuple(names) for role, names in by_role.items()}), left_out


def _is_index(title: str) -> bool:
    """Whether a column is a data frame's index, saved along with the data."""
    return re.fullmatch(_INDEX, plain(title)) is not None


def _first_rows(
    sources: list[tuple[Path, Source]], taken: dict[str, str], *, skip: bool
) -> tuple[Path, dict[str, pa.Array]]:
    """The first file that has rows, and its first block in the columns that have no role yet."""
    for path, source in sources:
        assigned = set(find_columns(path, source.header, taken))
        unassigned = [
            position
            for position, title in enumerate(source.header)
            if position not in assigned and not _is_index(title)
        ]
        with reading(path):
            # One assigned column is read too, so that there is always a column to count rows in.
            block = next(source.blocks([*unassigned, min(assigned)]), None)
            batch = block.parse() if block else None
        if batch and batch.malformed and not skip:
            raise ShardwrightError(f"{path}, {batch.first_malformed}{SKIPPING_ADVICE}")
        if batch and len(batch.columns[0]):
            names = [source.header[position].strip() for position in unassigned]
            return path, dict(zip(names, batch.columns, strict=False))
    raise ShardwrightError(f"data.path: {sources[0][0]} holds no rows")


def _role(name: str, column: pa.Array, config: TableData) -> str:
    """A role, or a reason to give it none."""
    if pa.types.is_nested(column.type):
        inner = column.type.value_type if values.is_list(column) else column.type
        usable = not (pa.types.is_nested(inner) or pa.types.is_floating(inner))
        return "multi_valued" if usable else f"of type {column.type}"
    override = config.per_column.get(name)
    if override and (override.buckets or override.transform):
        return "numeric"
    text = pc.utf8_lower(values.canonical(column))
    text = text.filter(pc.invert(pc.is_in(text, values.MISSING)))
    distinct = len(text.unique())

    def share(pattern: str) -> float:
        """The fraction of the values that match."""
        return float(pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0)

    if (override and override.value_separator) or share(re.escape(config.value_separator)) > 0.01:
        return "multi_valued"
    if override:
        return "categorical"
    if not distinct:
        return "empty in the first rows"
    snake_name = plain(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    if share(_DATE) > 0.9 or (re.fullmatch(_TIME_NAME, snake_name) and share(r"^\d{8}") > 0.9):
        return "a time"
    named_id = re.fullmatch(_ID_NAME, snake_name) and not re.search(_COUNT_NAME, snake_name)
    quantity = share(_QUANTITY) > 0.9 and (not named_id or share(r"\d[.,]\d") > 0.1)
    has_decimal_point = pa.types.is_floating(column.type) or values.holds(
        values.as_text(column), b"."
    )
    if quantity and (has_decimal_point or share(r"[^\d-]")):
        return "numeric"
    if len(text) >= _ENOUGH_ROWS and distinct >= _UNIQUE_SHARE * len(text):
        steps = np.diff(values.as_numbers(text)) if share(r"^\d+$") == 1 else np.zeros(1)
        if not quantity or share(r"^\d{10}") or (steps > 0).all():
            return "unique to each row"
    few_values = distinct <= _FEW_VALUES and len(text) // _FEW_VALUES > _FEW_VALUES
    looks_like_codes = share(r"^(0\d|\d{10})") or few_values
    return "numeric" if quantity and not looks_like_codes else "categorical"


def warnings_about(piece: Piece, recipe: Recipe) -> list[str]:
    """Warnings about features that cannot help with new rows, judged from one piece."""
    if piece.rows < _ENOUGH_ROWS:
        return []
    labels = piece.arrays["label"]
    warnings = []
    numeric = piece.arrays["numeric"].reshape(piece.rows, -1).T  # [columns, rows]
    scores = {
        name: (labels, np.nan_to_num(column, nan=-np.inf))
        for name, column in zip(recipe.numeric, numeric, strict=True)
    }
    for index, feature in enumerate(recipe.features):
        if not feature.separator:
            distinct, codes = np.unique(piece.arrays[f"ids_{index}"], return_inverse=True)
            if feature.table.ids != "buckets" and len(distinct) >= _UNIQUE_SHARE * piece.rows:
                warnings.append(
                    f"'{feature.column}' is unique to each of the first {piece.rows:,} rows, so "
                    "it may say nothing of new ones"
                )
            scores[feature.column] = _rates_of_the_other_half(labels, codes)
    for name, (column_labels, column_scores) in scores.items():
        if abs(_auc(column_labels, column_scores) - 0.5) >= _LEAKING_AUC - 0.5:
            warnings.append(
                f"'{name}' gives the label away: by itself, it predicts nearly every row"
            )
    return warnings


def _rates_of_the_other_half(labels: NDArray[Any], codes: NDArray[Any]) -> tuple[Any, Any]:
    """The labels of half the rows, and their ids' share of positives in the other half."""
    known = np.random.default_rng(0).random(len(labels)) < 0.5
    positives = np.bincount(codes[known], labels[known], codes.max() + 1)
    rates = (positives + labels.mean()) / (np.bincount(codes[known], minlength=len(positives)) + 1)
    return labels[~known], rates[codes[~known]]


def _auc(labels: NDArray[Any], scores: NDArray[Any]) -> float:
    """The area under the ROC curve, from [rows] each. 0.5 if a class has too few rows to tell."""
    positives, negatives = scores[labels == 1], np.sort(scores[labels == 0])
    if min(len(positives), len(negatives)) < 5:
        return 0.5
    twice_won = (
        negatives.searchsorted(positives).sum() + negatives.searchsorted(positives, "right").sum()
    )
    return float(twice_won / (2 * len(positives) * len(negatives)))
